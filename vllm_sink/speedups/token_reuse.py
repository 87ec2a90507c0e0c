"""Tokenise texts in pieces, and reuse those of a chat's earlier turns."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from vllm.inputs import TokensPrompt
from vllm.renderers.hf import BaseHfRenderer

from vllm_sink.compat.patch import Patch
from vllm_sink.speedups.piece_tokenizer import PieceTokenizer
from vllm_sink.speedups.text_cuts import Cuts

# Low enough that a system prompt, which is tokenised once more to find its pin, is remembered.
MIN_REUSED_CHARS = 256
MIN_REMEMBERED_TOKENS = 2**24

# The cache salt of the request being rendered, in a tuple. None where nobody has said whose text it is.
_salt: ContextVar[tuple[object] | None] = ContextVar("salt", default=None)


def _needs_more_than_ids(prompt: Any, params: Any) -> bool:
    """Whether vLLM wants each token's offsets, or to truncate in a way that depends on more than the ids."""
    has_media = prompt.get("multi_modal_data") or prompt.get("multi_modal_uuids")
    is_special = params.needs_detokenization or (has_media and params.truncation_side is not None)
    return params.return_token_offsets or (params.truncate_prompt_tokens is not None and bool(is_special))


def _max_length(params: Any) -> int | None:
    """vLLM truncates by itself where a request names the side, and would have all of the text tokenised."""
    return replace(params, truncation_side=None).get_encode_kwargs()["max_length"]


class ReusingRenderer(BaseHfRenderer):
    """Stands before `LimitedRenderer` among a renderer's bases, and keeps its limits piece by piece."""

    def render_chat(self, *args: Any, **kwargs: Any) -> Any:
        with self._reusing_tokens(**kwargs):
            return super().render_chat(*args, **kwargs)

    async def render_chat_async(self, *args: Any, **kwargs: Any) -> Any:
        with self._reusing_tokens(**kwargs):
            return await super().render_chat_async(*args, **kwargs)

    def render_cmpl(self, *args: Any, **kwargs: Any) -> Any:
        with self._reusing_tokens(**kwargs):
            return super().render_cmpl(*args, **kwargs)

    async def render_cmpl_async(self, *args: Any, **kwargs: Any) -> Any:
        with self._reusing_tokens(**kwargs):
            return await super().render_cmpl_async(*args, **kwargs)

    def tokenizes_in_pieces(self, prompt: Any, params: Any) -> bool:
        if (
            self._pieces is None
            or len(prompt["prompt"]) < MIN_REUSED_CHARS
            or _needs_more_than_ids(prompt, params)
        ):
            return False
        max_length = _max_length(params)
        return max_length is None or max_length > self._pieces.num_special_tokens

    def _tokenize_prompt(self, prompt: Any, params: Any) -> Any:
        if not self.tokenizes_in_pieces(prompt, params):
            return super()._tokenize_prompt(prompt, params)
        pieces, salt = self._pieces, _salt.get()
        assert pieces is not None
        limits = self.text_limits(pieces.cuts_between_words)
        ids = pieces.encode(
            prompt["prompt"],
            # Offline prompts carry their own salt, which may be any object.
            None if salt is None else repr((*salt, prompt.get("cache_salt"))),
            params.add_special_tokens,
            _max_length(params),
            # Without truncation, vLLM refuses a prompt that reaches `max_length`, whatever its ids.
            "right" if params.truncate_prompt_tokens is None else params.truncation_side,
            run=limits.run,
            check_length=limits.check_length if params.max_input_tokens is None else lambda _: None,
        )
        return TokensPrompt(prompt_token_ids=ids, **prompt)

    @cached_property
    def _pieces(self) -> PieceTokenizer | None:
        """Built on first use, when a model's own renderer has finished setting its tokenizer up."""
        capacity = max(MIN_REMEMBERED_TOKENS, 2 * self.admission.policy.stream_limit)
        return PieceTokenizer(self.tokenizer, cuts, capacity) if (cuts := Cuts.of(self.tokenizer)) else None

    @contextmanager
    def _reusing_tokens(
        self, prompt_extras: dict[str, Any] | None = None, skip_mm_cache: bool = False, **_: Any
    ) -> Iterator[None]:
        # Routes that only count or return tokens skip caches. Some take no salt, so they must leave no trace.
        token = _salt.set(None if skip_mm_cache else ((prompt_extras or {}).get("cache_salt"),))
        try:
            yield
        finally:
            _salt.reset(token)


RELIES_ON = (
    "vllm.renderers.base:BaseRenderer._tokenize_text_prompt",
    "vllm.renderers.hf:tokenize_prompt",
    "vllm.renderers.params:TokenizeParams.get_encode_kwargs",
    "vllm.renderers.params:TokenizeParams._truncation_indices",
)
PATCH = Patch(
    reason="vLLM tokenises the whole chat on every turn, in one call.",
    retire_when="The renderer has a tokenisation cache.",
    is_required=False,
    renderer=ReusingRenderer,
)
