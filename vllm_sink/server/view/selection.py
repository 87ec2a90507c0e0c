"""Which of a chat's messages are rendered, and which of those are pinned."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_sink.server.view.chat import CALL, REPLY, RESULT, SYSTEM, Chat
from vllm_sink.server.view.ruler import Message

OMITTED = "[Earlier messages were removed.]"


@dataclass(frozen=True)
class Selection:
    """The standing instructions, then `pinned` and `unpinned`, then every message from `rest` on."""

    chat: Chat
    pinned: Sequence[int]
    rest: int
    unpinned: Sequence[int] = ()
    first_reminder: int = 0
    """Gathered system messages before this one are dropped, unless they are pinned or part of the task."""

    @cached_property
    def indices(self) -> Sequence[int]:
        chat = self.chat
        kept = [*range(chat.num_standing), *self.pinned, *self.unpinned, *range(self.rest, len(chat))]
        dropped = chat.gathered.difference(self.reminders) if self.first_reminder else None
        return [index for index in kept if index not in dropped] if dropped else kept

    @cached_property
    def reminders(self) -> list[int]:
        """The gathered system messages that stay."""
        chat = self.chat
        needed = {*self.pinned, *(chat.task.indices if chat.task else ())} if chat.gathered else ()
        first = min(self.first_reminder, chat.newest.start)
        return [
            index
            for index in sorted(chat.gathered)
            if index in needed or (index >= first and (index >= self.rest or index in self.unpinned))
        ]

    @property
    def is_whole(self) -> bool:
        return len(self.indices) == len(self.chat)

    @cached_property
    def messages(self) -> Sequence[Message]:
        return self.chat.messages if self.is_whole else self._join(self.indices)

    @cached_property
    def pin(self) -> int:
        """In tokens. With no user message pinned, it runs up to the text of the first."""
        chat, pinned = self.chat, self.chat.in_place(self.pinned)
        head = [*chat.standing, *chat.pick(self.reminders), *self._join(pinned)]
        if pinned and chat.kinds[pinned[-1]] not in (REPLY, CALL):
            return chat.ruler.count_head(head, chat.has_user_after(self.pinned[-1]))
        return chat.ruler.count_preamble(head, has_later_user=len(chat.asks) > 1)

    def count_tail(self, start: int) -> int:
        return self.chat.count_tail(start, len(self.chat), self.reminders)

    @cached_property
    def last_ask_or_input(self) -> int:
        """Some templates print the gathered messages with the last user message, inside the window."""
        chat = self.chat
        return chat.asks[-1].start if chat.asks and chat.asks[-1].start >= self.rest else chat.newest.start

    def count_reminders_in_window(self) -> int:
        if not self.reminders:
            return 0
        start = self.last_ask_or_input
        return self.count_tail(start) - self.chat.count_tail(start, len(self.chat))

    def _join(self, indices: Sequence[int]) -> list[Message]:
        """Where a gap would leave a speaker talking twice, or the assistant first, the other one marks it."""
        chat = self.chat
        messages: list[Message] = []
        last, was_reply = chat.num_standing - 1, True
        for index in indices:
            if (kind := chat.kinds[index]) != SYSTEM:
                is_reply = kind in (REPLY, CALL)
                if is_reply == was_reply and kind != RESULT and chat.kinds[last + 1 : index].strip(SYSTEM):
                    messages.append(chat.ruler.say("user" if is_reply else "assistant", OMITTED))
                last, was_reply = index, is_reply
            messages.append(chat.messages[index])
        return messages
