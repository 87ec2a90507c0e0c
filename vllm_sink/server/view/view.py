"""A chosen view, and what it shows once its prompt is rendered."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from vllm_sink.server.view.chat import Chat
from vllm_sink.server.view.recall import Note, with_note
from vllm_sink.server.view.ruler import Message, Unmeasurable, serialize
from vllm_sink.server.view.selection import Selection
from vllm_sink.server.view.settings import ViewSettings

# A larger chat is never rendered whole, so the tokens that were cut from it are estimated.
MAX_COUNTED_BYTES = 2**21


class Question(NamedTuple):
    """The end of the prompt that the answer must see through the window."""

    num_tokens: int
    is_task: bool
    """It reaches back to a task that could not be pinned."""


@dataclass(frozen=True)
class View:
    sent: Chat
    selection: Selection
    settings: ViewSettings
    pin: int | None
    """None where the template does not show where it ends. It may be above the ceiling."""
    seam: int | None = None
    """The tokens before the cut that keeps the chat within the stream limit, if there is one."""
    note: Note | None = None

    @property
    def messages(self) -> Sequence[Message]:
        messages = self.selection.messages
        return with_note(self.selection.chat, messages, self.note) if self.note else messages

    @property
    def pin_fits(self) -> bool:
        return self.pin is not None and self.pin <= self.settings.ceiling

    @property
    def note_tokens(self) -> int:
        return self.note.num_tokens if self.note else 0

    @property
    def num_rewound(self) -> int:
        """How far the next turn, which drops the note, goes back from the newest user message's end."""
        if not self.note:
            return 0
        chat, ask = self.selection.chat, self.selection.chat.asks[-1]
        return self.note.num_tokens + chat.count_tail(ask.start, ask.end, self.selection.reminders)

    def recalled(self, num_visible: int) -> list[int]:
        """The quoted messages, while the window holds all of the note."""
        with suppress(Unmeasurable):
            if self.note:
                tail = self.selection.count_tail(self.selection.chat.asks[-1].start)
                return self.note.positions if tail + self.note.num_tokens <= num_visible else []
        return []

    @property
    def is_cut(self) -> bool:
        return not self.selection.is_whole

    @property
    def is_clipped(self) -> bool:
        return self.selection.chat is not self.sent

    @property
    def is_changed(self) -> bool:
        return self.is_cut or self.is_clipped

    @property
    def fits_cache_whole(self) -> bool:
        sent, cache = self.sent, self.settings.cache
        # Going back from the end measures each item, but only of a chat that may fit.
        if sent.has_media and sent.first_within(2 * cache) > sent.num_standing:
            return False
        return self._whole_tokens is not None and self._whole_tokens <= cache

    @property
    def is_opening_unpinned(self) -> bool:
        """Whether the current task is the chat's opening, and too long for the ceiling."""
        chat = self.selection.chat
        is_first_turn = chat.task is not None and chat.task is chat.asks[0]
        return self.settings.pin == "auto" and is_first_turn and self.selection.rest <= chat.asks[0].start

    def lacks_horizon(self, num_prompt: int) -> bool:
        """Whether the cut to the stream limit, which was placed by estimates, could change the answer."""
        if self.seam is None or self.settings.may_truncate:
            return False
        return self.settings.horizon is None or num_prompt - self.seam <= self.settings.horizon

    def question(self, num_prompt: int) -> Question | None:
        """None if all that the answer needs is pinned."""
        try:
            return self._question(num_prompt)
        except Unmeasurable:
            return Question(num_prompt, is_task=False)

    def num_cut(self, num_prompt: int) -> int:
        """The tokens that the chat would have had more, as it was sent."""
        if not self.is_changed:
            return 0
        num_prompt -= self.note_tokens
        if (whole := self._whole_tokens) is not None:
            return max(whole - num_prompt, 1)
        kept = self.selection.chat.messages[self.selection.rest :]
        tokens_per_byte = max(num_prompt - (self.pin or 0), 0) / len(serialize(kept))
        return max(
            round((self.sent.num_bytes - len(serialize(self.selection.messages))) * tokens_per_byte), 1
        )

    def first_visible(self, num_visible: int | None) -> int:
        """From which message on all are in view, given the window, or None if nothing has left it."""
        indices, chat = self.selection.indices, self.selection.chat
        num_dropped = len(chat) - len(indices)
        after_gap = next((index for n, index in enumerate(indices) if index - n == num_dropped), len(chat))
        if num_visible is None:
            return after_gap
        try:
            num_visible -= self.selection.count_reminders_in_window()
            first = chat.first_within(num_visible, floor=after_gap)
            if not self.note or first > chat.asks[-1].start:
                return first
            return min(
                chat.first_within(num_visible - self.note_tokens, floor=after_gap), chat.asks[-1].start
            )
        except Unmeasurable:
            return len(chat)

    def _question(self, num_prompt: int) -> Question | None:
        selection, chat, settings = self.selection, self.selection.chat, self.settings
        newest = chat.newest
        # A gathered system message stands at the top, where only the pin keeps it in view.
        if settings.pin == "none" and chat.gathered.intersection(newest) and selection.pin > settings.min_pin:
            return Question(num_prompt, is_task=False)
        starts = [start for start in self._needed_starts() if start not in selection.pinned]
        is_pinned_opening = chat.asks and newest.stop == chat.asks[0].end <= selection.rest
        if newest and not is_pinned_opening:
            if (alone := chat.count_tail(newest.start, newest.stop, selection.reminders)) > settings.window:
                return Question(alone, is_task=False)
            # An answer under way may have evicted its input since it began.
            if newest.stop > selection.rest and selection.count_tail(newest.start) <= settings.window:
                starts.append(newest.start)
        if not starts:
            return None
        # The note lies before the question, but after a task or tools that the window must hold too.
        is_behind_note = self.note and (
            min(starts) < chat.asks[-1].start or (min(starts) == chat.asks[-1].start and chat.moves_preamble)
        )
        return Question(
            selection.count_tail(min(starts)) + (self.note_tokens if is_behind_note else 0),
            settings.pin == "auto" and min(starts) < newest.start,
        )

    def _needed_starts(self) -> list[int]:
        """Beside the newest input: the task, and tools that are printed with the last user message."""
        chat = self.selection.chat
        if chat.task and self.settings.pin == "auto":
            return [chat.task.start, chat.asks[-1].start]
        if len(chat.asks) > 1 and chat.asks[-1].start < chat.newest.start and chat.moves_preamble:
            return [chat.asks[-1].start]
        return []

    @property
    def _whole_tokens(self) -> int | None:
        is_counted = self.sent.num_bytes <= max(MAX_COUNTED_BYTES, 16 * self.settings.cache)
        with suppress(Unmeasurable):
            return self.sent.num_tokens if is_counted else None
        return None
