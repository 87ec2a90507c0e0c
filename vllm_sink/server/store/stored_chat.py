"""The part of a stored chat that one turn loads, and what the next turn may leave out."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMValidationError

from vllm_sink.server.report import FIRST_VISIBLE, Report
from vllm_sink.server.store.items import ADDITIONAL_TOOLS, TOOL_SEARCH_OUTPUT, Item, reply_starts
from vllm_sink.server.view.carry import is_tail_short, leave_out
from vllm_sink.server.view.ruler import Unmeasurable
from vllm_sink.server.view.view import View

if TYPE_CHECKING:
    from vllm_sink.server.store.transcript import Transcript

# Items that no turn has seen yet are gone through in parts of this size, so that memory stays flat.
PART_ITEMS, PART_BYTES = 2**13, 2**21
# What was left out under other values of these may be needed after all.
_SETTINGS = (
    "window",
    "cache",
    "ceiling",
    "stream_limit",
    "pin",
    "min_pin",
    "overflow",
    "horizon",
    "may_truncate",
)


@dataclass(frozen=True)
class Carry:
    """What a turn hands to the next. It is stored as JSON."""

    num_seen: int = 0
    """The items of the chat that it accounts for."""
    gaps: Sequence[Sequence[int]] = ()
    """The start and stop of each run of items that is left out."""
    num_messages: int = 0
    num_tokens: int = 0
    settings: Sequence[Any] = ()


class LoadAgain(VLLMValidationError):
    """The turn cannot be answered from what was loaded. `StoredChat.next_carry` says what to load."""


class StoredChat:
    """It is `_kv_stored` on a Responses request that is stored, or that continues a stored chat.

    A position counts the items of the whole chat from 0: the stored ones, then the request's own.
    `loaded[n]` is the position of `input[n]`, which is `request.input[n]` as JSON. `read` gives any items,
    loaded or not. It and `prefixes` block, and raise an `HTTPException` if the store fails.
    """

    def __init__(self, transcript: "Transcript", carry: Carry, new_items: Sequence[Item]) -> None:
        """Blocks. With many items that no turn has seen, it loads the next part, and is not `is_complete`."""
        self._transcript, self.carry, self.next_carry = transcript, carry, carry
        self._new_items = new_items
        self._stop = transcript.stop_within(carry.num_seen, carry.num_seen + PART_ITEMS, PART_BYTES)
        self.is_complete = self._stop == transcript.length
        edges = [0, *(edge for gap in carry.gaps for edge in gap), self._stop]
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        self.items = [item for span in spans for item in transcript.read(*span)]
        positions = [position for span in spans for position in range(*span)]
        if self.is_complete:
            self.items += new_items
            positions += range(self._stop, self._stop + len(new_items))
        elif (starts := reply_starts(self.items)) and positions[starts[-1]] > carry.num_seen:
            # Like a turn, a part should end where a reply is due.
            self._stop = positions[starts[-1]]
            del self.items[starts[-1] :], positions[starts[-1] :]
        self._num_seen = positions[-1] + 1 if positions else 0
        # vLLM moves these from a request's input to its tools.
        in_input = [n for n, item in enumerate(self.items) if item.get("type") != ADDITIONAL_TOOLS]
        self._positions, self.input = positions, [self.items[n] for n in in_input]
        self.loaded = [positions[n] for n in in_input]

    def prefixes(self, stop: int) -> Iterator[tuple[object, int]]:
        return self._transcript.prefixes(min(stop, self._stop))

    def read_media(self, digest: str) -> str:
        return self._transcript.read_media(digest)

    def read(self, start: int, stop: int) -> list[Item]:
        own = self._new_items[max(start - self._stop, 0) : max(stop - self._stop, 0)]
        return [*self._transcript.read(start, stop), *own]

    def settle(self, view: View | None, num_prompt: int) -> None:
        """Once the loaded items are rendered: check that they were enough, and find the next carry."""
        self.next_carry = replace(self.carry, num_seen=self._num_seen)
        try:
            is_enough = view is None or self._settle(view, num_prompt)
        except Unmeasurable:
            is_enough = not self.carry.gaps
        if not is_enough:
            self.next_carry = Carry()
        if not (is_enough and self.is_complete):
            raise LoadAgain("This chat template does not show which part of a stored chat can be left out.")

    def for_whole_chat(self, report: Report) -> Report:
        """The report counts in `request.input`, and knows nothing of what was left out."""
        about = dict(report.about_messages)
        if FIRST_VISIBLE in about:
            after_gaps = self.carry.gaps[-1][1] if self.carry.gaps else 0
            first = about[FIRST_VISIBLE] and [*self.loaded, self._num_seen][about[FIRST_VISIBLE]]
            about[FIRST_VISIBLE] = max(first, after_gaps)
        return replace(report, num_cut=report.num_cut + self.carry.num_tokens, about_messages=about)

    def _settle(self, view: View, num_prompt: int) -> bool:
        carry, settings = self.carry, [getattr(view.settings, name) for name in _SETTINGS]
        if (edges := self._step_edges(view)) is None:
            return not carry.gaps
        seam = bisect.bisect_left(edges, carry.gaps[-1][1]) if carry.gaps else 0
        if seam and (carry.settings != settings or is_tail_short(view, seam, num_prompt)):
            return False
        loading_tools = (
            bisect.bisect(edges, position) - 1
            for position, item in zip(self._positions, self.items, strict=True)
            if item.get("type") in (ADDITIONAL_TOOLS, TOOL_SEARCH_OUTPUT)
        )
        if left_out := leave_out(view, seam, loading_tools):
            self.next_carry = Carry(
                self._num_seen,
                _joined([*carry.gaps, *(edges[step : step + 2] for step in left_out.steps)]),
                carry.num_messages + len(left_out.messages),
                carry.num_tokens + left_out.num_tokens,
                settings,
            )
        return True

    def _step_edges(self, view: View) -> list[int] | None:
        """The position at which each of the view's steps starts. None if its replies are not the items'."""
        starts = reply_starts(self.input)
        if starts and all(item.get("role") in ("system", "developer") for item in self.input[: starts[0]]):
            # A greeting belongs to the opening.
            del starts[0]
        return [0, *(self.loaded[n] for n in starts)] if len(starts) == len(view.sent.reply_starts) else None


def stored_chat_of(request: Any) -> StoredChat | None:
    """A field of that name in the request's body is not one."""
    stored = getattr(request, "_kv_stored", None)
    return stored if isinstance(stored, StoredChat) else None


def _joined(gaps: Sequence[Sequence[int]]) -> list[list[int]]:
    joined: list[list[int]] = []
    for start, stop in sorted(map(tuple, gaps)):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    return joined
