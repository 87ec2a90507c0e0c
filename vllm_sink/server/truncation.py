"""Truncation that cuts to the cache, not the stream limit, and spares the pin.

The renderer would cut before the pin is known, so it is told to keep everything and admission cuts. A chat
that asks for automatic truncation needs none: the window drops its history, and its view keeps to the limit.
"""

from dataclasses import dataclass, replace
from typing import Any

from vllm.renderers import BaseRenderer, TokenizeParams

from vllm_sink.policy import SinkPolicy
from vllm_sink.server.item_edges import drop_items

_PER_TOKEN_KEYS = ("prompt_token_ids", "prompt_token_offsets", "prompt_embeds", "is_token_ids")


@dataclass(frozen=True)
class Truncation:
    """A cut from the left that is still to be made."""

    limit: int | None
    """Tokens to keep; None is automatic."""
    echo_tokenizer: Any
    """Set where the response repeats the prompt, whose text must then follow the cut."""

    def num_kept(self, policy: SinkPolicy, pin: int) -> int:
        # Like stock vLLM, leave room for one token of output.
        return min(policy.cache, pin + policy.window) - 1 if self.limit is None else self.limit

    def cut(self, prompt: dict[str, Any], dropped: range) -> None:
        drop_items(prompt, dropped)
        for key in _PER_TOKEN_KEYS:
            if (values := prompt.get(key)) is None:
                continue
            kept = [*range(dropped.start), *range(dropped.stop, len(values))]
            prompt[key] = [values[index] for index in kept] if isinstance(values, list) else values[kept]
        if self.echo_tokenizer is not None:
            prompt["prompt"] = self.echo_tokenizer.decode(prompt["prompt_token_ids"])


def is_automatic(renderer: BaseRenderer, params: TokenizeParams | None) -> bool:
    return params is not None and (params.truncate_prompt_tokens or 0) < 0 and _cuts_left(renderer, params)


def _cuts_left(renderer: BaseRenderer, params: TokenizeParams) -> bool:
    return (params.truncation_side or getattr(renderer.tokenizer, "truncation_side", None)) == "left"


def defer_truncation(
    renderer: BaseRenderer, policy: SinkPolicy, params: TokenizeParams | None, is_chat: bool
) -> tuple[TokenizeParams | None, Truncation | None]:
    """What the renderer should be given, and the cut that is then left for admission."""
    if params is None or params.truncate_prompt_tokens is None:
        return params, None
    limit = None if params.truncate_prompt_tokens < 0 else params.truncate_prompt_tokens
    if not _cuts_left(renderer, params):
        return replace(params, truncate_prompt_tokens=policy.cache - 1) if limit is None else params, None
    if limit is None and is_chat:
        return replace(params, truncate_prompt_tokens=None), None
    if limit is not None and not is_chat:
        # "The last N tokens" of a plain prompt means just that.
        return params, None
    truncation = Truncation(limit, echo_tokenizer=renderer.tokenizer if params.needs_detokenization else None)
    return replace(params, truncate_prompt_tokens=None, max_total_tokens=None), truncation
