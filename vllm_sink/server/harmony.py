"""Measure and admit a gpt-oss chat. Harmony has no template: it renders one message after another."""

from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.openai.parser.harmony_utils import render_for_completion
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers import TokenizeParams
from vllm.renderers.online_renderer import OnlineRenderer

from vllm_sink.compat import targets
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy
from vllm_sink.server.admission import Admission, Prompt
from vllm_sink.server.chat import Chat
from vllm_sink.server.http_admission import generates
from vllm_sink.server.prompt_notes import PromptNotes
from vllm_sink.server.truncation import defer_truncation


class HarmonyChat(Chat):
    def __init__(self, messages: Sequence[Any]) -> None:
        super().__init__(messages, has_tools=False)
        preamble = self.messages[: self.num_system_messages]
        self.has_tools = any(getattr(part, "tools", None) for message in preamble for part in message.content)

    def role(self, index: int) -> str:
        return self.messages[index].author.role.value

    def count_head(self, task: int | None) -> int:
        head = self.messages[: self.num_system_messages if task is None else task + 1]
        return len(render_for_completion(head)) - len(render_for_completion([]))

    def count_tail(self, start: int, end: int) -> int:
        return len(render_for_completion(self.messages[start:end]))


def _render_chat(original: Original, self: OnlineRenderer, request: Any, *args: Any, **kwargs: Any) -> Any:
    messages, prompts = original(self, request, *args, **kwargs)
    # There are no messages where a router forwarded token ids.
    if messages and (policy := SinkPolicy.of(self.renderer.config)):
        tok_params = request.build_tok_params(self.model_config)
        _, truncation = defer_truncation(self.renderer, policy, tok_params, is_chat=True)
        PromptNotes(HarmonyChat(messages), truncation).attach_to(prompts[0])
    if self.kv_admission and generates(request, kwargs):
        self.kv_admission.admit_request(request, prompts)
    return messages, prompts


def _render_response(
    original: Original,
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
    PromptNotes(HarmonyChat(messages), truncation).attach_to(prompt)
    return prompt


def _admit_response(original: Original, self: OnlineRenderer, request: Any, **kwargs: Any) -> Any:
    result = original(self, request, **kwargs)
    if self.kv_admission and not isinstance(result, ErrorResponse):
        self.kv_admission.admit_request(request, [result.engine_input])
    return result


PATCH = Patch(
    reason="Harmony goes round the renderer and preprocess_chat, where every other model's chats are noted "
    "and admitted.",
    retire_when="Harmony has a subclass of BaseRenderer.",
    is_required=True,
    wraps={
        f"{targets.ONLINE_RENDERER}._make_request_with_harmony": _render_chat,
        f"{targets.ONLINE_RENDERER}.render_responses_harmony_messages": _render_response,
        f"{targets.ONLINE_RENDERER}._render_responses_with_harmony": _admit_response,
    },
)
