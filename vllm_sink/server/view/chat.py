"""A chat's parts and their sizes. Sizes are measured when first needed, a few messages at a time."""

import bisect
import math
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from vllm_sink.server.view.ruler import SYSTEM_ROLES, Message, Messages, Ruler, serialize

# Each message is a letter of `Chat.kinds`, so that parts of a long chat are found by searching a string.
SYSTEM, USER, RESULT, REPLY, CALL = "surac"
_KINDS = {"user": USER, "assistant": REPLY, **dict.fromkeys(SYSTEM_ROLES, SYSTEM)}
_INPUTS = re.compile(f"[{SYSTEM}{USER}{RESULT}]+")

# Lengths are measured, and remembered, for about this many messages at a time.
STRETCH = 16
# More tokens than a template puts around one message.
MAX_FRAMING = 64


class Ask(NamedTuple):
    """User messages with no reply between them, and the system messages among them."""

    start: int
    end: int
    begins_turn: bool
    """Otherwise they came in the middle of a tool loop."""

    @property
    def indices(self) -> range:
        return range(self.start, self.end)


class Chat:
    def __init__(self, messages: Messages, ruler: Ruler) -> None:
        self.messages = messages
        self.ruler = ruler
        self.kinds = "".join(map(self._kind, messages))
        self.num_standing = len(messages) - len(self.kinds.lstrip(SYSTEM))
        self.standing = messages[: self.num_standing]
        self._stretches: dict[int, Sequence[int]] = {}

    def __len__(self) -> int:
        return len(self.messages)

    def _kind(self, message: Message) -> str:
        kind = _KINDS.get(self.ruler.role(message), RESULT)
        return CALL if kind == REPLY and self.ruler.calls_tools(message) else kind

    @cached_property
    def num_bytes(self) -> int:
        return len(serialize(self.messages))

    @cached_property
    def has_media(self) -> bool:
        return self.ruler.count_items(self.messages) > 0

    @cached_property
    def num_tokens(self) -> int:
        """Unlike the other sizes, this takes a rendering of the whole chat."""
        return self.ruler.count(self.messages)

    @cached_property
    def inputs(self) -> list[range]:
        """The runs of messages between the assistant's."""
        return [range(*run.span()) for run in _INPUTS.finditer(self.kinds, self.num_standing)]

    @cached_property
    def reply_starts(self) -> list[int]:
        """Where a chat can be cut without parting a tool call from its results."""
        return [run.stop for run in self.inputs if run.stop < len(self)]

    @cached_property
    def asks(self) -> list[Ask]:
        asks: list[Ask] = []
        for run in self.inputs:
            if USER in (kinds := self.kinds[run.start : run.stop]):
                start = run.stop - len(kinds.lstrip(RESULT))
                asks.append(Ask(start, run.stop, not asks or self.kinds[start - 1] == REPLY))
        return asks

    @cached_property
    def task(self) -> Ask | None:
        """The messages that began the current turn."""
        return next((ask for ask in reversed(self.asks) if ask.begins_turn), None)

    @cached_property
    def newest(self) -> range:
        """The latest input. Assistant messages after it are an answer that is finished or under way."""
        return self.inputs[-1] if self.inputs else range(len(self), len(self))

    @cached_property
    def gathered(self) -> frozenset[int]:
        """The later system messages that the template prints with the first."""
        later = (match.start() for match in re.compile(SYSTEM).finditer(self.kinds, self.num_standing))
        if not (roles := {index: self.ruler.role(self.messages[index]) for index in later}):
            return frozenset()
        gathered = self.ruler.remember(self.ruler.gathered_roles, self.standing, sorted(set(roles.values())))
        return frozenset(index for index, role in roles.items() if role in gathered)

    @cached_property
    def framing(self) -> int:
        """What the template prints around a last user message: in some, the tools and system prompt."""
        return self.ruler.remember(self.ruler.count_tail, self.standing, None, [self.ruler.say("user", ".")])

    @cached_property
    def moves_preamble(self) -> bool:
        """Whether the template prints the tools or the system prompt with the last user message."""
        return len({self.ruler.count_preamble(self.standing, later) for later in (False, True)}) > 1

    def has_user_after(self, index: int) -> bool:
        return bool(self.asks) and self.asks[-1].end - 1 > index

    def in_place(self, indices: Iterable[int]) -> list[int]:
        return [index for index in indices if index not in self.gathered]

    def pick(self, indices: Iterable[int]) -> list[Message]:
        return [self.messages[index] for index in indices]

    def texts(self, index: int) -> list[str]:
        return self.ruler.texts(self.messages[index])

    def at_most(self, start: int, end: int) -> float:
        """Tokens that these messages cannot pass, found without rendering them. Media can have any number."""
        if self.has_media and self.ruler.count_items(self.messages[start:end]):
            return math.inf
        return len(serialize(self.messages[start:end])) + MAX_FRAMING * (end - start)

    def count_tail(self, start: int, end: int, reminders: Iterable[int] = ()) -> int:
        """From message `start` to the answer, if the chat ended at `end` and kept these reminders."""
        indices = self.in_place(range(start, end))
        reply = self.messages[start - 1] if start and self.kinds.startswith(RESULT, start) else None
        standing = [*self.standing, *self.pick(reminders)]
        return self.ruler.remember(self.ruler.count_tail, standing, reply, self.pick(indices))

    def length(self, index: int) -> int:
        start, lengths = self._stretch_at(index)
        return lengths[index - start]

    def first_within(self, num_tokens: int, end: int | None = None, floor: int = 0) -> int:
        """The lowest index, down to `floor`, from which the messages up to `end` fit `num_tokens`."""
        index = len(self) if end is None else end
        while index > max(floor, self.num_standing):
            start, lengths = self._stretch_at(index - 1)
            for length in reversed(lengths[max(floor - start, 0) : index - start]):
                if (num_tokens := num_tokens - length) < 0:
                    return index
                index -= 1
        return index

    def first_holding(self, share: float, floor: int) -> int:
        """The lowest index, down to `floor`, from which the media take this share of a prompt's limit."""
        for index in reversed(range(floor, len(self))):
            if (share := share - self.ruler.media_share(self.messages[index])) < 0:
                return index + 1
        return floor

    @cached_property
    def _stretch_edges(self) -> list[int]:
        return [self.num_standing, *self.reply_starts[STRETCH // 2 :: STRETCH // 2], len(self)]

    def _stretch_at(self, index: int) -> tuple[int, Sequence[int]]:
        number = bisect.bisect(self._stretch_edges, index)
        start, end = self._stretch_edges[number - 1 : number + 1]
        if start not in self._stretches:
            self._stretches[start] = self._measure_stretch(start, end)
        return start, self._stretches[start]

    def _measure_stretch(self, start: int, end: int) -> Sequence[int]:
        indices = self.in_place(range(start, end))
        place = (end == len(self), self.has_user_after(end - 1))
        ruler, before = self.ruler, self._stand_ins_before(start)
        measured = ruler.remember(ruler.lengths, self.standing, before, self.pick(indices), *place)
        lengths = dict(zip(indices, measured, strict=True))
        return [lengths.get(index, 0) for index in range(start, end)]

    def _stand_ins_before(self, start: int) -> list[Message]:
        """The step before a reply, with short texts: how a template ends a message depends on its kind."""
        if start == self.num_standing:
            return []
        ruler, run = self.ruler, self.inputs[bisect.bisect_left(self.reply_starts, start)]
        step = self.pick(self.in_place(range(max(run.start - 1, self.num_standing), start)))
        opening = [ruler.say("user", ".")] if run.start > self.num_standing else []
        return [*opening, *(ruler.edit_texts(message, lambda text: text[-8:]) for message in step)]
