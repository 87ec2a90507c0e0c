"""Which part of a chat no later view depends on, so that a stored chat need not load it again.

A chat is left out by the step: from the start of a reply to the start of the next. What stays gives the same
pin as the whole chat, and the same last horizon of tokens, however the chat goes on.
"""

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from vllm_sink.server.view.chat import CALL, MAX_FRAMING, RESULT, SYSTEM, Chat
from vllm_sink.server.view.choice import opening_of
from vllm_sink.server.view.history import head_holding
from vllm_sink.server.view.ruler import serialize
from vllm_sink.server.view.selection import Selection
from vllm_sink.server.view.settings import ViewSettings
from vllm_sink.server.view.task import latest_asks, lead_in_floor, task_cuts
from vllm_sink.server.view.view import MAX_COUNTED_BYTES, View

# Leaving more out makes one turn cold. Loading this much text on each turn costs a few milliseconds.
MIN_STRIDE = 2**15


@dataclass(frozen=True)
class LeftOut:
    steps: list[int]
    """Step 0 is all before the first of the chat's `reply_starts`."""
    messages: set[int]
    """The indices of those in the steps."""
    num_tokens: int


def leave_out(view: View, seam: int, kept: Iterable[int], stride: int | None = None) -> LeftOut | None:
    """None until the chat has grown far enough from step `seam`, before which the last gap is.

    The steps `kept` stay in any case. `stride` is that growth in tokens, where no cache must stay warm.
    """
    sent, settings = view.sent, view.settings
    edges = [0, *sent.reply_starts, len(sent)]
    reach = _reach(settings)
    most = reach * 5 // 4 + (stride or _stride(reach, settings, sent.has_media))
    if settings.overflow == "none" or sent.at_most(edges[seam], len(sent)) <= most:
        return None
    opening = opening_of(sent, settings)
    later = _after_next_ask(opening.chat)
    # The first has been measured for the view, and mostly settles it.
    if any(chat.first_within(most) <= edges[seam + 1] for chat in (opening.chat, later)):
        return None
    tail = _tail_start(later, reach)
    needed = {_step_of(sent, index) for span in _needed(opening, settings) for index in span}
    needed.update(kept, range(tail, len(edges) - 1))
    needed.update([_step_of(sent, index) for step in needed for index in _asks_over(sent, edges, step)])
    steps = [step for step in range(tail) if step not in needed]
    if not steps or steps[-1] < seam:
        return None
    dropped = {index for step in steps for index in range(edges[step], edges[step + 1])}
    return LeftOut(steps, dropped, _count(_after_next_ask(sent), dropped))


def is_tail_short(view: View, seam: int, num_prompt: int) -> bool:
    """Whether what was left out before step `seam` could have changed this answer."""
    selection, start = view.selection, view.sent.reply_starts[seam - 1]
    if selection.rest > start:
        return False
    head = replace(selection, pinned=[*selection.pinned, *range(selection.rest, start)], rest=start)
    return replace(view, seam=head.pin).lacks_horizon(num_prompt)


def _reach(settings: ViewSettings) -> int:
    """Reminders are chosen from a window and a half, and a chat that fits the cache has another view."""
    return max(min(settings.horizon or settings.stream_limit, settings.stream_limit), 2 * settings.cache)


def _stride(reach: int, settings: ViewSettings, has_media: bool) -> int:
    """Where there is room, it ends before the stream limit would make a cut of its own."""
    wanted = 2 * reach if has_media else max(2 * reach, MIN_STRIDE)
    return max(min(wanted, (settings.stream_limit - reach) // 2), reach // 2)


def _after_next_ask(chat: Chat) -> Chat:
    """Some templates drop a turn's reasoning once the user speaks again, which shortens the tail."""
    say = chat.ruler.say
    reply = [say("assistant", ".")] if chat.newest.stop == len(chat) else []
    return Chat([*chat.messages, *reply, say("user", ".")], chat.ruler)


def _tail_start(chat: Chat, reach: int) -> int:
    """Lengths run a little high, so the tail is counted too, less the two messages that stand in."""
    wanted = reach
    while step := _step_of(chat, chat.first_within(wanted := wanted * 5 // 4 + 1) - 1):
        if chat.count_tail(chat.reply_starts[step - 1] + 1, len(chat)) > reach + 2 * MAX_FRAMING:
            break
    return step


def _step_of(chat: Chat, index: int) -> int:
    return bisect.bisect(chat.reply_starts, index)


def _needed(opening: Selection, settings: ViewSettings) -> Iterator[Iterable[int]]:
    """The messages, beside the tail, by which the pin is chosen."""
    chat = opening.chat
    yield range(chat.asks[0].end if chat.asks else 1)
    yield _pinned_after(opening, settings)
    # One system message of a role can change how the template prints all the others.
    roles = {
        chat.ruler.role(chat.messages[n]): n for n in reversed(range(len(chat))) if chat.kinds[n] == SYSTEM
    }
    yield roles.values()
    if settings.pin != "auto" or not chat.asks:
        return
    # These tell whether the opening was a task that ran tools.
    yield (index for kind in (CALL, RESULT) if (index := chat.kinds.find(kind, chat.asks[0].end)) >= 0)
    yield islice((ask.start for ask in chat.asks if ask.begins_turn), 2)
    yield from _leading_to(chat, len(chat.asks), settings)
    # The newest cut may yet be given up for the one before: its loop shrinks when its reasoning is dropped.
    for cut in islice(task_cuts(opening, settings), 2):
        yield from _leading_to(chat, cut.number, settings)
        yield range(chat.asks[cut.number].start, cut.loop_end)
        yield _pinned_after(cut.selection, settings)


def _pinned_after(selection: Selection, settings: ViewSettings) -> range:
    """A pin that is given as a count runs on into these messages."""
    head = head_holding(selection, selection.pin + settings.min_pin)
    return range(selection.rest, head[0] if head else len(selection.chat))


def _leading_to(chat: Chat, number: int, settings: ViewSettings) -> Iterator[Iterable[int]]:
    """What may be pinned with ask `number`, which may be still to come, and the first that does not fit."""
    turn = max(n for n, ask in enumerate(chat.asks[: number + 1]) if ask.begins_turn)
    task, added = chat.asks[turn], chat.asks[turn + 1 : number]
    start = chat.first_within(settings.window // 4, task.start, lead_in_floor(chat, task))
    yield range(max(start - 1, 0), task.end)
    num_fitting = len(latest_asks(chat, added, settings.window // 4))
    yield (ask.start for ask in added[-num_fitting - 1 :])


def _asks_over(chat: Chat, edges: list[int], step: int) -> Iterator[int]:
    """The asks that a step answers. Without them it would lengthen the loop of an earlier one."""
    number = bisect.bisect_left(chat.asks, edges[step + 1], key=lambda ask: ask.start) - 1
    if number >= 0:
        yield chat.asks[number].start
        yield next(chat.asks[n].start for n in range(number, -1, -1) if chat.asks[n].begins_turn)


def _count(chat: Chat, dropped: set[int]) -> int:
    """As in a view, the tokens of a chat too large to render are estimated."""
    kept = [message for index, message in enumerate(chat.messages) if index not in dropped]
    num_kept, dropped_bytes = chat.ruler.count(kept), len(serialize(chat.pick(dropped)))
    if dropped_bytes <= MAX_COUNTED_BYTES:
        return chat.ruler.count(chat.messages) - num_kept
    return round(dropped_bytes * (num_kept - chat.framing) / len(serialize(kept)))
