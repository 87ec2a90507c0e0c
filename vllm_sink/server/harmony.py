"""Choose and admit the view of a gpt-oss chat, which vLLM renders without the renderer."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm.entrypoints.openai.parser.harmony_utils import render_for_completion
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers import TokenizeParams
from vllm.renderers.online_renderer import OnlineRenderer

from vllm_sink.compat import targets
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.harmony_ruler import HarmonyRuler
from vllm_sink.server.http_admission import only_counts
from vllm_sink.server.options import RequestOptions
from vllm_sink.server.prompt_notes import Chooser, Prompt, PromptNotes
from vllm_sink.server.truncation import defer_truncation, is_automatic
from vllm_sink.server.view.chat import Chat
from vllm_sink.server.view.view import View


@dataclass
class _Rendering:
    """One chat on its way through vLLM's code, which builds its messages and renders them in one go."""

    renderer: Any
    options: RequestOptions
    tok_params: TokenizeParams | None
    cache_salt: str | None
    chooser: Chooser | None = None
    view: View | None = None

    def choose(self, messages: list[Any]) -> list[Any]:
        renderer = self.renderer
        settings = renderer.admission.view_settings(self.options, is_automatic(renderer, self.tok_params))
        ruler = HarmonyRuler(renderer.measurements, scope=self.cache_salt)
        self.chooser = chooser = renderer.view_chooser(
            Chat(list(messages), ruler), self.options, self.cache_salt
        )
        self.view = chooser(settings)
        return list(self.view.messages)

    def note_on(self, prompt: Prompt) -> None:
        _, truncation = defer_truncation(self.renderer, self.renderer.admission.policy, self.tok_params, True)
        PromptNotes(self.view, self.chooser, _render_again, truncation).attach_to(prompt)


_rendering: ContextVar[_Rendering | None] = ContextVar("harmony_rendering", default=None)


@contextmanager
def _choosing_view(
    self: OnlineRenderer, options: RequestOptions, tok_params: TokenizeParams | None, cache_salt: str | None
) -> Iterator[_Rendering]:
    rendering = _Rendering(self.renderer, options, tok_params, cache_salt)
    token = _rendering.set(rendering)
    try:
        yield rendering
    finally:
        _rendering.reset(token)


def _render_again(view: View) -> Prompt:
    return {"prompt_token_ids": render_for_completion(list(view.messages))}


def _render_view(original: Original, messages: list[Any]) -> list[int]:
    rendering = _rendering.get()
    return original(rendering.choose(messages) if rendering else messages)


def _render_chat(original: Original, self: OnlineRenderer, request: Any, *args: Any, **kwargs: Any) -> Any:
    if not (admission := self.kv_admission) or only_counts(kwargs):
        return original(self, request, *args, **kwargs)
    options = admission.prepare(request)
    tok_params = request.build_tok_params(self.model_config)
    with _choosing_view(self, options, tok_params, request.cache_salt) as rendering:
        messages, prompts = original(self, request, *args, **kwargs)
    rendering.note_on(prompts[0])
    admission.admit_request(request, options, prompts)
    return messages, prompts


def _render_response(original: Original, self: OnlineRenderer, request: Any, **kwargs: Any) -> Any:
    if not (admission := self.kv_admission):
        return original(self, request, **kwargs)
    options = admission.prepare(request)
    with _choosing_view(self, options, None, None):
        result = original(self, request, **kwargs)
    if not isinstance(result, ErrorResponse):
        admission.admit_request(request, options, [result.engine_input])
    return result


def _render_round(
    original: Original,
    self: OnlineRenderer,
    messages: list[Any],
    *,
    cache_salt: str | None,
    tok_params: TokenizeParams | None = None,
) -> Prompt:
    """Each round of a response's built-in tools. Later ones get their options at the engine's door."""
    if not (admission := self.kv_admission):
        return original(self, messages, cache_salt=cache_salt, tok_params=tok_params)
    options = first.options if (first := _rendering.get()) else RequestOptions()
    deferred, _ = defer_truncation(self.renderer, admission.policy, tok_params, is_chat=True)
    with (
        _choosing_view(self, options, tok_params, cache_salt) as rendering,
        admission.explaining_stream_limit(),
    ):
        prompt = original(self, messages, cache_salt=cache_salt, tok_params=deferred)
    rendering.note_on(prompt)
    return prompt


PATCH = Patch(
    reason="Harmony goes round the renderer and preprocess_chat, where every other model's chats get their "
    "view and are admitted.",
    retire_when="Harmony has a subclass of BaseRenderer.",
    is_required=True,
    wraps={
        "vllm.renderers.online_renderer:render_for_completion": _render_view,
        f"{targets.ONLINE_RENDERER}._make_request_with_harmony": _render_chat,
        f"{targets.ONLINE_RENDERER}._render_responses_with_harmony": _render_response,
        f"{targets.ONLINE_RENDERER}.render_responses_harmony_messages": _render_round,
    },
)
