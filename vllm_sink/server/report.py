"""What an HTTP client is told about its prompt: how much is pinned, and what the model does not see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from vllm_sink.policy import SinkPolicy
from vllm_sink.server.prompt_notes import PromptNotes
from vllm_sink.server.view.chat import CALL, REPLY

PINNED, EVICTED, FIRST_VISIBLE = FIELDS = (
    "kv_pinned_tokens",
    "kv_evicted_tokens",
    "kv_first_visible_message",
)


@dataclass(frozen=True)
class Report:
    policy: SinkPolicy
    pin: int
    num_prompt: int
    num_cut: int
    first_visible: int | None
    """Among the messages that the client sent, when the answer starts. None for a plain prompt."""

    @classmethod
    def of(cls, policy: SinkPolicy, notes: PromptNotes, pin: int, sent: Sequence[Any] | None) -> Self:
        """`sent` is the client's own list, from which vLLM made the chat's messages."""
        admitted, view = notes.admitted, notes.view
        assert admitted is not None
        first_visible = None
        if view and sent is not None:
            num_unpinned = admitted.num_prompt - pin
            has_gap = num_unpinned > policy.window or notes.num_truncated
            index = view.first_visible(min(num_unpinned, policy.window) if has_gap else None)
            first_visible = _among_sent(view.sent.kinds, index, sent) if index else 0
        return cls(policy, pin, admitted.num_prompt, admitted.num_cut, first_visible)

    def counts(self, num_tokens: int) -> dict[str, int]:
        """For the last of this many tokens of prompt and answer."""
        evicted = self.num_cut + self.policy.evicted_tokens(num_tokens, self.pin)
        counts = {PINNED: min(self.pin, num_tokens), EVICTED: evicted}
        return counts if self.first_visible is None else {**counts, FIRST_VISIBLE: self.first_visible}


def reports_of(request: Any) -> list[Report]:
    """One for each prompt that was admitted for the request."""
    return getattr(request, "_kv_reports", [])


def total_counts(counts: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """Like the rest of `usage`, the counts of several prompts add up. They have no one first message."""
    if len(counts) == 1:
        return dict(counts[0])
    return {name: sum(each[name] for each in counts) for name in (PINNED, EVICTED) if counts}


def _among_sent(kinds: str, index: int, sent: Sequence[Any]) -> int:
    """Routes split and join messages, but the assistant and the others take the same turns in both lists.

    Where `index` is inside a turn that was split or joined, all of that turn counts as out of view.
    """
    ours = groupby(reversed(kinds), key=(REPLY, CALL).__contains__)
    theirs = groupby(reversed(sent), key=_is_assistants)
    num_visible, first = len(kinds) - index, len(sent)
    for (_, our_turn), (_, their_turn) in zip(ours, theirs, strict=False):
        num_ours, num_theirs = len(list(our_turn)), len(list(their_turn))
        if num_visible < num_ours:
            return first - num_visible if num_ours == num_theirs else first
        num_visible, first = num_visible - num_ours, first - num_theirs
    return first


def _is_assistants(item: Any) -> bool:
    """The items of a Responses request that have no role are the assistant's, but for its tools' outputs."""
    fields = item if isinstance(item, Mapping) else vars(item)
    if role := fields.get("role"):
        return role == "assistant"
    return not str(fields.get("type")).endswith(("_output", "_response"))
