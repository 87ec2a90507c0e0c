"""Target: the two methods of `OnlineRenderer` that render gpt-oss chats, to attach a `Source`.

Reason: Harmony goes round `BaseRenderer`, where `prompt_sources` does this for every other model.
Retired by: a Harmony subclass of `BaseRenderer`.
"""

from collections.abc import Callable
from typing import Any

from vllm.renderers import TokenizeParams
from vllm.renderers.online_renderer import OnlineRenderer

from vllm_sink.frontend.admission import Admission, Prompt
from vllm_sink.frontend.harmony_chat import HarmonyChat
from vllm_sink.frontend.source import Source
from vllm_sink.frontend.truncation import defer_truncation
from vllm_sink.patches import wrap
from vllm_sink.policy import SinkPolicy


def install() -> None:
    wrap(OnlineRenderer, "_make_request_with_harmony", _render_chat)
    wrap(OnlineRenderer, "render_responses_harmony_messages", _render_response)


def _render_chat(
    original: Callable[..., Any], self: OnlineRenderer, request: Any, *args: Any, **kwargs: Any
) -> Any:
    messages, prompts = original(self, request, *args, **kwargs)
    # There are no messages where a router forwarded token ids.
    if messages and (policy := SinkPolicy.of(self.renderer.config)):
        tok_params = request.build_tok_params(self.model_config)
        _, truncation = defer_truncation(self.renderer, policy, tok_params, is_chat=True)
        Source(HarmonyChat(messages), truncation).attach_to(prompts[0])
    return messages, prompts


def _render_response(
    original: Callable[..., Prompt],
    self: OnlineRenderer,
    messages: list[Any],
    tok_params: TokenizeParams | None = None,
    **kwargs: Any,
) -> Prompt:
    if not (admission := Admission.of(self.renderer)):
        return original(self, messages, tok_params=tok_params, **kwargs)
    tok_params, truncation = defer_truncation(self.renderer, admission.policy, tok_params, is_chat=True)
    with admission.explaining_stream_limit():
        prompt = original(self, messages, tok_params=tok_params, **kwargs)
    Source(HarmonyChat(messages), truncation).attach_to(prompt)
    return prompt
