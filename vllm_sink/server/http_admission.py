"""Admit an HTTP request as soon as it is rendered: once a stream has begun, its status cannot be 400."""

from collections.abc import Mapping
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers import BaseRenderer
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.utils.async_utils import make_async

from vllm_sink.compat import targets
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy
from vllm_sink.server.admission import Admission, Prompt
from vllm_sink.server.options import OPTION_NAMES, with_pin
from vllm_sink.server.prompt_notes import PromptNotes

# In order of precedence; a request type has one or two of them.
_MAX_TOKENS_FIELDS = ("max_output_tokens", "max_completion_tokens", "max_tokens")


class HttpAdmission(Admission):
    def __init__(self, renderer: BaseRenderer, policy: SinkPolicy) -> None:
        super().__init__(renderer, policy)
        self._model_max_tokens = renderer.model_config.get_diff_sampling_param().get("max_tokens")

    def check_unrendered(self, request: Any, body: Mapping[str, Any]) -> None:
        """The raw body shows what parsing hides: `true` read as 1, and options outside `vllm_xargs`."""
        for name in OPTION_NAMES:
            if name in body:
                message = f'{name} belongs inside vllm_xargs: "vllm_xargs": {{"{name}": ...}}.'
                self.refuse("bad_argument", message, name)
        if isinstance(extra_args := body.get("vllm_xargs"), Mapping):
            self.parse_options(extra_args)
        if (max_tokens := _asked_max_tokens(request) or 0) > self.policy.stream_limit:
            self.refuse_above_stream_limit(
                f"max_tokens={max_tokens} cannot be greater than {self.policy.stream_limit}.", "max_tokens"
            )

    def admit_request(self, request: Any, prompts: list[Prompt]) -> None:
        """Write the pin and the length into the request, from which vLLM builds its sampling parameters."""
        asked = _asked_max_tokens(request)
        min_tokens = getattr(request, "min_tokens", None) or 0
        is_beam_search = getattr(request, "use_beam_search", False)
        # Only a completion holds several prompts, and they share one pin and one max_tokens.
        for prompt in prompts:
            admitted = self.admit(prompt, request.vllm_xargs, asked, min_tokens, is_beam_search)
            request.vllm_xargs = with_pin(request.vllm_xargs, admitted.pin)
            if asked is None:
                setattr(
                    request, _max_tokens_fields(request)[0], self._note_default(prompt, admitted.max_tokens)
                )

    def admit_tokens(self, request: Any, prompt: Prompt) -> None:
        """The token-in, token-out route sends sampling parameters as they are."""
        params = request.sampling_params
        asked = params.max_tokens if request.is_sampling_param_provided("max_tokens") else None
        admitted = self.admit(prompt, params.extra_args, asked, params.min_tokens)
        if asked is None:
            self._note_default(prompt, admitted.max_tokens)

    def _note_default(self, prompt: Prompt, max_tokens: int) -> int:
        """A lower default in the model's generation config still holds."""
        notes = PromptNotes.of(prompt)
        notes.default_max_tokens = min(max_tokens, self._model_max_tokens or max_tokens)
        notes.attach_to(prompt)
        return notes.default_max_tokens


def _asked_max_tokens(request: Any) -> int | None:
    # Not `getattr`, which would warn that a chat's `max_tokens` is deprecated.
    values = (vars(request)[name] for name in _max_tokens_fields(request))
    return next((value for value in values if value is not None), None)


def _max_tokens_fields(request: Any) -> list[str]:
    return [name for name in _MAX_TOKENS_FIELDS if name in type(request).model_fields]


def _add_admission(original: Original, self: OnlineRenderer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.kv_admission = HttpAdmission.of(self.renderer)


async def _check_unrendered(original: Original, self: Any, request: Any, raw_request: Any = None) -> Any:
    if admission := self.online_renderer.kv_admission:
        # Starlette keeps a parsed body there. Batch jobs and Ray have none, and asking for it would block.
        admission.check_unrendered(request, getattr(raw_request, "_json", None) or request.model_extra or {})
    return await original(self, request, raw_request)


def generates(request: Any, kwargs: dict[str, Any]) -> bool:
    """The routes that only count tokens have request types or tokenising parameters of their own."""
    return isinstance(request, ChatCompletionRequest | ResponsesRequest) and not kwargs.get("tok_params")


async def _admit_chat(
    original: Original, self: OnlineRenderer, request: Any, *args: Any, **kwargs: Any
) -> Any:
    conversation, prompts = await original(self, request, *args, **kwargs)
    if self.kv_admission and generates(request, kwargs):
        # Finding the pin renders and tokenises the system prompt, which must not stall other streams.
        await make_async(self.kv_admission.admit_request, executor=self.renderer._executor)(request, prompts)
    return conversation, prompts


async def _admit_completion(original: Original, self: OnlineRenderer, request: Any, **kwargs: Any) -> Any:
    prompts = await original(self, request, **kwargs)
    if self.kv_admission and not isinstance(prompts, ErrorResponse):
        self.kv_admission.admit_request(request, prompts)
    return prompts


async def _admit_tokens(
    original: Original, self: ServingTokens, request: Any, *args: Any, **kwargs: Any
) -> Any:
    prompt = await original(self, request, *args, **kwargs)
    if admission := self.online_renderer.kv_admission:
        admission.admit_tokens(request, prompt)
    return prompt


PATCH = Patch(
    reason="vLLM lets a request into the engine only after a stream's headers are sent, too late for an "
    "HTTP 400. By then it has replaced an omitted max_tokens with all of the stream limit.",
    retire_when="A plugin hook runs between rendering and the start of the response.",
    is_required=True,
    wraps={
        f"{targets.ONLINE_RENDERER}.__init__": _add_admission,
        f"{targets.CHAT}.create_chat_completion": _check_unrendered,
        f"{targets.CHAT_BATCH}.create_batch_chat_completion": _check_unrendered,
        f"{targets.COMPLETION}.create_completion": _check_unrendered,
        f"{targets.RESPONSES}.create_responses": _check_unrendered,
        f"{targets.ONLINE_RENDERER}.preprocess_chat": _admit_chat,
        f"{targets.ONLINE_RENDERER}.render_completion": _admit_completion,
        f"{targets.TOKENS}.build_engine_input": _admit_tokens,
    },
)
