"""Target: the methods in which each route builds its `usage`, to add the pinned and evicted counts.

Reason: eviction is otherwise invisible to the client, and `usage` is where the official clients show
fields that they do not know.
Retired by: a hook for extra usage fields.
"""

from collections.abc import AsyncIterator, Callable
from typing import Any

from vllm.entrypoints.anthropic import protocol as anthropic_protocol
from vllm.entrypoints.anthropic import serving as anthropic_serving
from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

from vllm_sink.frontend.usage import EVICTED_FIELD, PINNED_FIELD, Tally, stamp, stamp_event
from vllm_sink.patches import wrap

Original = Callable[..., Any]


def install() -> None:
    wrap(OpenAIServingChat, "chat_completion_full_generator", _chat)
    wrap(OpenAIServingChat, "chat_completion_stream_generator_raw", _chat_stream)
    wrap(OpenAIServingChatBatch, "render_batch_chat_request", _keep_batch_requests)
    wrap(OpenAIServingChatBatch, "chat_completion_full_generator_batch", _chat_batch)
    wrap(OpenAIServingCompletion, "request_output_to_completion_response", _completion)
    wrap(OpenAIServingCompletion, "completion_stream_generator", _completion_stream)
    wrap(OpenAIServingResponses, "responses_full_generator", _response)
    wrap(anthropic_serving, "_build_anthropic_usage", _anthropic_usage)
    # Unlike the OpenAI models it drops unknown fields, and those that hold it have copied its schema.
    anthropic_protocol.AnthropicUsage.model_config["extra"] = "allow"
    for name in ("AnthropicUsage", "AnthropicMessagesResponse", "AnthropicStreamEvent"):
        getattr(anthropic_protocol, name).model_rebuild(force=True)


def _tallies(handler: Any, requests: list[Any]) -> list[Tally]:
    """One for each prompt, or none with the policy off."""
    admission = handler.online_renderer.kv_admission
    return [Tally(admission, request.vllm_xargs) for request in requests] if admission else []


async def _chat(original: Original, self: Any, request: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if tallies := _tallies(self, [request]):
        outputs = tallies[0].watch(outputs)
    return stamp(await original(self, request, outputs, *args, **kwargs), tallies)


def _chat_stream(original: Original, self: Any, request: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if not (tallies := _tallies(self, [request])):
        return original(self, request, outputs, *args, **kwargs)
    chunks = original(self, request, tallies[0].watch(outputs), *args, **kwargs)
    return (stamp(chunk, tallies) async for chunk in chunks)


async def _keep_batch_requests(original: Original, self: Any, request: Any) -> Any:
    rendered = await original(self, request)
    if isinstance(rendered, tuple):
        request._kv_single_requests = rendered[0]
    return rendered


async def _chat_batch(
    original: Original, self: Any, request: Any, outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if tallies := _tallies(self, request._kv_single_requests):
        outputs = [tally.watch(stream) for tally, stream in zip(tallies, outputs, strict=True)]
    return stamp(await original(self, request, outputs, *args, **kwargs), tallies)


def _completion(original: Original, self: Any, outputs: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    tallies = _tallies(self, [request] * len(outputs))
    for tally, output in zip(tallies, outputs, strict=False):
        tally.add(output)
    return stamp(original(self, outputs, request, *args, **kwargs), tallies)


def _completion_stream(
    original: Original, self: Any, request: Any, prompts: list[Any], outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (tallies := _tallies(self, [request] * len(prompts))):
        return original(self, request, prompts, outputs, *args, **kwargs)

    async def watched() -> AsyncIterator[Any]:
        async for index, output in outputs:
            tallies[index].add(output)
            yield index, output

    events = original(self, request, prompts, watched(), *args, **kwargs)
    return (stamp_event(event, tallies) async for event in events)


async def _response(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    response = await original(self, request, *args, **kwargs)
    if (tallies := _tallies(self, [request])) and (usage := getattr(response, "usage", None)):
        # Built-in tools make several rounds, of which the last is the longest.
        tallies[0].num_prompt = (usage.input_tokens_details.input_tokens_per_turn or [usage.input_tokens])[-1]
        tallies[0].num_output[0] = (
            usage.output_tokens_details.output_tokens_per_turn or [usage.output_tokens]
        )[-1]
    return stamp(response, tallies)


def _anthropic_usage(original: Original, usage: Any) -> Any:
    converted = original(usage)
    for name in (PINNED_FIELD, EVICTED_FIELD):
        if hasattr(usage, name):
            setattr(converted, name, getattr(usage, name))
    return converted
