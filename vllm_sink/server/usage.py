"""Tell the client what was pinned and what was forgotten, in more fields of `usage`."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import Any

from vllm.entrypoints.anthropic.protocol import (
    AnthropicMessagesResponse,
    AnthropicStreamEvent,
    AnthropicUsage,
)
from vllm.outputs import RequestOutput

from vllm_sink.compat import targets
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.report import FIELDS, Report, reports_of, total


class Tally:
    """The length of one prompt's stream. With several choices, that of the longest."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.num_prompt = report.num_prompt
        self.num_output: Counter[int] = Counter()

    def add(self, output: RequestOutput) -> None:
        """Takes deltas, or one final output."""
        for choice in output.outputs:
            self.num_output[choice.index] += len(choice.token_ids)

    async def watch(self, outputs: AsyncIterator[RequestOutput]) -> AsyncIterator[RequestOutput]:
        async for output in outputs:
            self.add(output)
            yield output

    def fields(self) -> dict[str, Any]:
        return self._report.fields(self.num_prompt + max(self.num_output.values(), default=0))


def _total(tallies: Sequence[Tally]) -> dict[str, Any]:
    return total([tally.fields() for tally in tallies])


def stamp(response: Any, tallies: Sequence[Tally]) -> Any:
    """Errors, and most chunks of a stream, have no `usage`."""
    if (usage := getattr(response, "usage", None)) is not None:
        for name, count in _total(tallies).items():
            setattr(usage, name, count)
    return response


def stamp_event(event: str, tallies: Sequence[Tally]) -> str:
    """The same for a server-sent event. Inside a JSON string the quotes would be escaped."""
    opening = '"usage":{'
    if opening not in event:
        return event
    members = json.dumps(_total(tallies), separators=(",", ":"))[1:-1]
    return event.replace(opening, f"{opening}{members},", 1)


def _tallies(request: Any) -> list[Tally]:
    """One for each prompt, or none with the policy off."""
    return list(map(Tally, reports_of(request)))


async def _chat(original: Original, self: Any, request: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if tallies := _tallies(request):
        outputs = tallies[0].watch(outputs)
    return stamp(await original(self, request, outputs, *args, **kwargs), tallies)


def _chat_stream(original: Original, self: Any, request: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if not (tallies := _tallies(request)):
        return original(self, request, outputs, *args, **kwargs)
    chunks = original(self, request, tallies[0].watch(outputs), *args, **kwargs)
    return (stamp(chunk, tallies) async for chunk in chunks)


async def _chat_batch(
    original: Original, self: Any, request: Any, outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if tallies := _tallies(request):
        outputs = [tally.watch(stream) for tally, stream in zip(tallies, outputs, strict=True)]
    return stamp(await original(self, request, outputs, *args, **kwargs), tallies)


def _completion(original: Original, self: Any, outputs: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    tallies = _tallies(request)
    for tally, output in zip(tallies, outputs, strict=False):
        tally.add(output)
    return stamp(original(self, outputs, request, *args, **kwargs), tallies)


def _completion_stream(
    original: Original, self: Any, request: Any, prompts: list[Any], outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if not (tallies := _tallies(request)):
        return original(self, request, prompts, outputs, *args, **kwargs)

    async def watched() -> AsyncIterator[Any]:
        async for index, output in outputs:
            tallies[index].add(output)
            yield index, output

    events = original(self, request, prompts, watched(), *args, **kwargs)
    return (stamp_event(event, tallies) async for event in events)


async def _response(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    response = await original(self, request, *args, **kwargs)
    if (tallies := _tallies(request)) and (usage := getattr(response, "usage", None)):
        # Built-in tools make several rounds, of which the last is the longest.
        tallies[0].num_prompt = (usage.input_tokens_details.input_tokens_per_turn or [usage.input_tokens])[-1]
        tallies[0].num_output[0] = (
            usage.output_tokens_details.output_tokens_per_turn or [usage.output_tokens]
        )[-1]
    return stamp(response, tallies)


def _anthropic_usage(original: Original, usage: Any) -> Any:
    converted = original(usage)
    for name in FIELDS:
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
        f"{targets.CHAT_BATCH}.chat_completion_full_generator_batch": _chat_batch,
        f"{targets.COMPLETION}.request_output_to_completion_response": _completion,
        f"{targets.COMPLETION}.completion_stream_generator": _completion_stream,
        f"{targets.RESPONSES}.responses_full_generator": _response,
        "vllm.entrypoints.anthropic.serving:_build_anthropic_usage": _anthropic_usage,
    },
    changes=("vllm.entrypoints.anthropic.protocol:AnthropicUsage",),
    set_up=_allow_more_anthropic_usage,
)
