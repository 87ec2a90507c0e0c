"""Tell the client how many tokens were pinned and how many evicted, in two more fields of `usage`."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from vllm.entrypoints.anthropic.protocol import (
    AnthropicMessagesResponse,
    AnthropicStreamEvent,
    AnthropicUsage,
)
from vllm.outputs import RequestOutput

from vllm_sink.compat import targets
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.admission import Admission

PINNED_FIELD = "kv_pinned_tokens"
EVICTED_FIELD = "kv_evicted_tokens"


class Tally:
    """The length of one prompt's stream. With several choices, that of the longest."""

    def __init__(self, admission: Admission, extra_args: Mapping[str, Any] | None) -> None:
        self._policy = admission.policy
        self._pin = admission.granted(admission.policy.pinned_tokens(extra_args))
        self.num_prompt = 0
        self.num_output: Counter[int] = Counter()

    def add(self, output: RequestOutput) -> None:
        """Takes deltas, or one final output."""
        if output.prompt_token_ids:
            self.num_prompt = len(output.prompt_token_ids)
        for choice in output.outputs:
            self.num_output[choice.index] += len(choice.token_ids)

    async def watch(self, outputs: AsyncIterator[RequestOutput]) -> AsyncIterator[RequestOutput]:
        async for output in outputs:
            self.add(output)
            yield output

    def counts(self) -> dict[str, int]:
        length = self.num_prompt + max(self.num_output.values(), default=0)
        evicted = self._policy.evicted_tokens(length, self._pin)
        return {PINNED_FIELD: min(self._pin, length), EVICTED_FIELD: evicted}


def total_counts(tallies: Iterable[Tally]) -> dict[str, int]:
    """Like the rest of `usage`, the counts of several prompts add up."""
    total: Counter[str] = Counter()
    for tally in tallies:
        total.update(tally.counts())
    return dict(total)


def stamp(response: Any, tallies: Iterable[Tally]) -> Any:
    """Errors, and most chunks of a stream, have no `usage`."""
    if (usage := getattr(response, "usage", None)) is not None:
        for name, count in total_counts(tallies).items():
            setattr(usage, name, count)
    return response


def stamp_event(event: str, tallies: Iterable[Tally]) -> str:
    """The same for a server-sent event. Inside a JSON string the quotes would be escaped."""
    opening = '"usage":{'
    if opening not in event:
        return event
    members = json.dumps(total_counts(tallies), separators=(",", ":"))[1:-1]
    return event.replace(opening, f"{opening}{members},", 1)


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


def _allow_more_anthropic_usage() -> None:
    """Unlike the OpenAI models it drops unknown fields, and those that hold it have copied its schema."""
    AnthropicUsage.model_config["extra"] = "allow"
    for model in (AnthropicUsage, AnthropicMessagesResponse, AnthropicStreamEvent):
        model.model_rebuild(force=True)


PATCH = Patch(
    reason="Eviction is otherwise invisible to the client, and usage is where the official clients show "
    "fields that they do not know.",
    retire_when="There is a hook for extra usage fields.",
    is_required=True,
    wraps={
        f"{targets.CHAT}.chat_completion_full_generator": _chat,
        f"{targets.CHAT}.chat_completion_stream_generator_raw": _chat_stream,
        f"{targets.CHAT_BATCH}.render_batch_chat_request": _keep_batch_requests,
        f"{targets.CHAT_BATCH}.chat_completion_full_generator_batch": _chat_batch,
        f"{targets.COMPLETION}.request_output_to_completion_response": _completion,
        f"{targets.COMPLETION}.completion_stream_generator": _completion_stream,
        f"{targets.RESPONSES}.responses_full_generator": _response,
        "vllm.entrypoints.anthropic.serving:_build_anthropic_usage": _anthropic_usage,
    },
    changes=("vllm.entrypoints.anthropic.protocol:AnthropicUsage",),
    set_up=_allow_more_anthropic_usage,
)
