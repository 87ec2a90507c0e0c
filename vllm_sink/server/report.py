"""What an HTTP client is told about its prompt: how much is pinned, and what the model does not see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from vllm_sink.policy import SinkPolicy
from vllm_sink.server.options import RequestOptions
from vllm_sink.server.places import first_from, items_of
from vllm_sink.server.prompt_notes import PromptNotes

PINNED, EVICTED, FIRST_VISIBLE, RECALLED = FIELDS = (
    "kv_pinned_tokens",
    "kv_evicted_tokens",
    "kv_first_visible_message",
    "kv_recalled_messages",
)


@dataclass(frozen=True)
class Report:
    policy: SinkPolicy
    pin: int
    num_prompt: int
    num_cut: int
    about_messages: Mapping[str, Any]
    """The fields that only a chat has. They count in the client's list, and hold when the answer starts."""

    @classmethod
    def of(
        cls, policy: SinkPolicy, notes: PromptNotes, pin: int, sent: Sequence[Any], options: RequestOptions
    ) -> Self:
        """`sent` is the client's own list, from which vLLM made the chat's messages."""
        admitted, view = notes.admitted, notes.view
        assert admitted is not None
        about_messages: dict[str, Any] = {}
        if view:
            num_unpinned, kinds = admitted.num_prompt - pin, view.sent.kinds
            has_gap = num_unpinned > policy.window or notes.num_truncated
            num_visible = min(num_unpinned, policy.window)
            about_messages[FIRST_VISIBLE] = first_from(
                kinds, view.first_visible(num_visible if has_gap else None), sent
            )
            if view.settings.recall_tokens:
                recalled = view.recalled(num_visible)
                about_messages[RECALLED] = (
                    recalled if options.history_of else items_of(view.sent, recalled, sent)
                )
        return cls(policy, pin, admitted.num_prompt, admitted.num_cut, about_messages)

    def fields(self, num_tokens: int) -> dict[str, Any]:
        """For the last of this many tokens of prompt and answer."""
        evicted = self.num_cut + self.policy.evicted_tokens(num_tokens, self.pin)
        return {PINNED: min(self.pin, num_tokens), EVICTED: evicted, **self.about_messages}


def reports_of(request: Any) -> list[Report]:
    """One for each prompt that was admitted. `getattr` would also find a field of the request's body."""
    return vars(request).get("_kv_reports", [])


def total(fields: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Like the rest of `usage`, the counts of several prompts add up. They share no list of messages."""
    if len(fields) == 1:
        return dict(fields[0])
    return {name: sum(each[name] for each in fields) for name in (PINNED, EVICTED) if fields}
