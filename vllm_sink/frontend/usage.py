"""Tell the client how many tokens were pinned and how many evicted, in two more fields of `usage`."""

import json
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from vllm.outputs import RequestOutput

from vllm_sink.frontend.admission import Admission

PINNED_FIELD = "kv_pinned_tokens"
EVICTED_FIELD = "kv_evicted_tokens"


class Tally:
    """The length of one prompt's stream. With several choices, that of the longest."""

    def __init__(self, admission: Admission, extra_args: Mapping[str, Any] | None) -> None:
        self._policy = admission.policy
        self._pin = min(admission.policy.pinned_tokens(extra_args), admission.ceiling)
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
