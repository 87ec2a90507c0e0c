"""Target: the handlers of the generating routes, and the points where each has rendered its prompt.

Reason: vLLM lets a request into the engine only after a stream's headers are sent, too late for an HTTP 400,
and by then has replaced an omitted `max_tokens` with all of the stream limit.
Retired by: a plugin hook that runs between rendering and the start of the response.
"""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers.online_renderer import OnlineRenderer
from vllm.utils.async_utils import make_async

from vllm_sink.frontend.http_admission import HttpAdmission
from vllm_sink.patches import wrap

Original = Callable[..., Any]


def install() -> None:
    wrap(OnlineRenderer, "__init__", _add_admission)
    wrap(OpenAIServingChat, "create_chat_completion", _check_unrendered)
    wrap(OpenAIServingChatBatch, "create_batch_chat_completion", _check_unrendered)
    wrap(OpenAIServingCompletion, "create_completion", _check_unrendered)
    wrap(OpenAIServingResponses, "create_responses", _check_unrendered)
    wrap(OnlineRenderer, "preprocess_chat", _admit_chat)
    wrap(OnlineRenderer, "_make_request_with_harmony", _admit_harmony_chat)
    wrap(OnlineRenderer, "_render_responses_with_harmony", _admit_harmony_response)
    wrap(OnlineRenderer, "render_completion", _admit_completion)
    wrap(ServingTokens, "build_engine_input", _admit_tokens)


def _add_admission(original: Original, self: OnlineRenderer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.kv_admission = HttpAdmission.of(self.renderer)


async def _check_unrendered(original: Original, self: Any, request: Any, raw_request: Any = None) -> Any:
    if admission := self.online_renderer.kv_admission:
        # Starlette keeps a parsed body there. Batch jobs and Ray have none, and asking for it would block.
        admission.check_unrendered(request, getattr(raw_request, "_json", None) or request.model_extra or {})
    return await original(self, request, raw_request)


def _generates(request: Any, kwargs: dict[str, Any]) -> bool:
    """The routes that only count tokens have request types or tokenising parameters of their own."""
    return isinstance(request, ChatCompletionRequest | ResponsesRequest) and not kwargs.get("tok_params")


async def _admit_chat(
    original: Original, self: OnlineRenderer, request: Any, *args: Any, **kwargs: Any
) -> Any:
    conversation, prompts = await original(self, request, *args, **kwargs)
    if self.kv_admission and _generates(request, kwargs):
        # Finding the pin renders and tokenises the system prompt, which must not stall other streams.
        await make_async(self.kv_admission.admit_request, executor=self.renderer._executor)(request, prompts)
    return conversation, prompts


def _admit_harmony_chat(
    original: Original, self: OnlineRenderer, request: Any, *args: Any, **kwargs: Any
) -> Any:
    messages, prompts = original(self, request, *args, **kwargs)
    if self.kv_admission and _generates(request, kwargs):
        self.kv_admission.admit_request(request, prompts)
    return messages, prompts


def _admit_harmony_response(original: Original, self: OnlineRenderer, request: Any, **kwargs: Any) -> Any:
    result = original(self, request, **kwargs)
    if self.kv_admission and not isinstance(result, ErrorResponse):
        self.kv_admission.admit_request(request, [result.engine_input])
    return result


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
