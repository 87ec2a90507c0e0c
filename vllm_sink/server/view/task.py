"""Keep an agent's task in view, however long its tool loop grows.

Only a prefix can be pinned. So when the task nears the window's edge, the history before it is dropped and
the pin runs through it. Later requests find the same cut again, until another task needs one.
"""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_sink.server.view.chat import CALL, RESULT, USER, Ask, Chat
from vllm_sink.server.view.selection import Selection
from vllm_sink.server.view.settings import ViewSettings

# A long loop is measured in growing steps, since its start alone may settle the matter.
FIRST_STEPS = 4


class TaskCut(NamedTuple):
    selection: Selection
    number: int
    """Of the ask that it pins."""
    loop_end: int
    """The messages from that ask up to here are enough to need the cut."""


def pin_task(opening: Selection, settings: ViewSettings) -> Selection:
    """`opening` pins the chat's opening, and stands where no task needs more."""
    return next((cut.selection for cut in task_cuts(opening, settings)), opening)


def task_cuts(opening: Selection, settings: ViewSettings) -> Iterator[TaskCut]:
    """Newest first, the cuts that were needed and fit the ceiling."""
    chat = opening.chat
    for number, end in _lifetimes(chat):
        ask = chat.asks[number]
        if (loop_end := _outgrown_at(chat, ask.start, end, settings.most_input)) is None:
            continue
        if ask.end == chat.newest.stop and chat.count_tail(ask.start, ask.end) > settings.window:
            # Starting the answer does not get a paste past the limit of new input.
            continue
        cuts = [replace(opening, pinned=pinned, rest=ask.end) for pinned in _pins(chat, number, settings)]
        if cuts[-1].pin <= settings.ceiling:
            yield TaskCut(next(cut for cut in cuts if cut.pin <= settings.ceiling), number, loop_end)


def _lifetimes(chat: Chat) -> Iterator[tuple[int, int]]:
    """Newest first, each ask that messages followed while it was current, and where the last of them ends.

    A task is current until the next turn. What the user adds in a tool loop is, until the user adds more.
    """
    turn_end = ask_end = len(chat)
    for number in reversed(range(len(chat.asks))):
        ask = chat.asks[number]
        if (end := turn_end if ask.begins_turn else ask_end) > ask.end:
            yield number, end
        if number:
            ask_end = chat.reply_starts[bisect.bisect(chat.reply_starts, ask.start) - 1]
            turn_end = ask_end if ask.begins_turn else turn_end


def _outgrown_at(chat: Chat, start: int, end: int, limit: int) -> int | None:
    if chat.at_most(start, end) + chat.framing <= limit:
        return None
    first = bisect.bisect(chat.reply_starts, start)
    steps = FIRST_STEPS
    while first + steps < len(chat.reply_starts) and (step_end := chat.reply_starts[first + steps]) < end:
        if chat.count_tail(start, step_end) > limit:
            return step_end
        steps *= 2
    return end if chat.count_tail(start, end) > limit else None


def _pins(chat: Chat, number: int, settings: ViewSettings) -> Iterator[list[int]]:
    """The messages that could be pinned for ask `number`, from the most that is wanted to the least."""
    turn = next(earlier for earlier in range(number, -1, -1) if chat.asks[earlier].begins_turn)
    task, first = chat.asks[turn], chat.asks[0]
    needed = _user_part(chat, [task, chat.asks[number]])
    added = _user_part(chat, latest_asks(chat, chat.asks[turn + 1 : number], settings.window // 4))
    greeting = range(chat.num_standing, first.start)
    is_finished = turn > 0 and _ran_tools(chat, first)
    openings = [greeting] if is_finished else [range(chat.num_standing, first.end), greeting]
    last_reply = range(max(task.start - 1, first.end), task.start)
    lead_in = range(min(_lead_in_start(chat, turn, settings.window // 4), last_reply.start), task.start)
    for more in ([*lead_in, *added], last_reply, ()):
        for opening in openings:
            yield sorted({*opening, *more, *needed})


def _user_part(chat: Chat, asks: list[Ask]) -> list[int]:
    """Tool results would be parted from their calls."""
    return [index for ask in asks for index in ask.indices if chat.kinds[index] != RESULT]


def latest_asks(chat: Chat, asks: list[Ask], num_tokens: int) -> list[Ask]:
    latest = []
    for ask in reversed(asks):
        if (num_tokens := num_tokens - sum(map(chat.length, ask.indices))) < 0:
            break
        latest.append(ask)
    return latest


def _ran_tools(chat: Chat, task: Ask) -> bool:
    next_task = next(ask for ask in chat.asks if ask.begins_turn and ask.start > task.start)
    return not {CALL, RESULT}.isdisjoint(chat.kinds[task.end : next_task.start])


def lead_in_floor(chat: Chat, task: Ask) -> int:
    last_tool = max(chat.kinds.rfind(kind, 0, task.start) for kind in (CALL, RESULT))
    return max(last_tool + 1, chat.asks[0].end)


def _lead_in_start(chat: Chat, turn: int, num_tokens: int) -> int:
    """Where the exchanges since the last tool call begin, or as many whole ones as take `num_tokens`."""
    task = chat.asks[turn]
    floor = lead_in_floor(chat, task)
    start = chat.first_within(num_tokens, task.start, floor)
    if start <= floor and USER not in chat.kinds[floor : floor + 1]:
        return floor
    return next((ask.start for ask in chat.asks[:turn] if ask.start >= start and ask.begins_turn), task.start)
