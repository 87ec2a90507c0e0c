"""Drop history that has left the window, where keeping it would cost the pin or pass a limit.

Each drop makes one turn cold. So it moves in large steps, to places that a longer chat finds again.
"""

import bisect
from dataclasses import replace

from vllm_sink.server.view.chat import Chat
from vllm_sink.server.view.selection import Selection
from vllm_sink.server.view.settings import ViewSettings

# Under pressure from the ceiling, reminders are kept for the latest half of the window, then a quarter...
REMINDER_SHARES = (1, 2, 4, 8, 16)
SPARE_MEDIA_SHARE, MEDIA_HORIZONS = 1 / 8, 3


def roundest(low: int, high: int) -> int:
    """The number from `low` to `high` that ends in most binary zeros. It holds while the range slides far."""
    return high & -(1 << ((low - 1) ^ high).bit_length() - 1) if low else 0


def keep_recent_reminders(fewest: Selection, settings: ViewSettings) -> Selection:
    """Bring back the gathered system messages whose place is in the window, as far as the pin holds them."""
    chat = fewest.chat
    if len(fewest.reminders) == len(replace(fewest, first_reminder=0).reminders):
        return fewest
    start = fewest.last_ask_or_input
    most_tail = max(settings.most_input, fewest.count_tail(start))
    # Places are numbered from the first message of the whole chat that is no standing instruction.
    shift = settings.num_left_out - chat.num_standing
    for share in REMINDER_SHARES:
        reach = settings.window // share
        oldest, latest = (chat.first_within(tokens) + shift for tokens in (reach * 3 // 2, reach))
        more = replace(fewest, first_reminder=roundest(oldest, latest) - shift)
        if (settings.pin == "none" or more.pin <= settings.ceiling) and more.count_tail(start) <= most_tail:
            return more
    return fewest


def cut_to_stream_limit(
    selection: Selection, pin: int, settings: ViewSettings
) -> tuple[Selection, int] | None:
    """Drop whole messages after the pin, if needed and possible. Also gives the tokens before the cut.

    Unless the client asked to truncate, what stays reaches past the horizon: the answer is the same.
    """
    chat = selection.chat
    room = settings.stream_limit - min(settings.cache, settings.stream_limit // 8)
    if settings.horizon is None and not settings.may_truncate:
        return None
    if pin + chat.at_most(selection.rest, len(chat)) <= room or not (head := head_holding(selection, pin)):
        return None
    head_end, seam = head
    floor = _oldest_media(chat, head_end, room - seam, settings) if chat.has_media else head_end
    if (oldest := chat.first_within(room - seam, floor=floor)) == head_end:
        return None
    if oldest == floor:
        room = seam + sum(map(chat.length, range(oldest, len(chat))))
    starts = chat.reply_starts
    low = bisect.bisect_left(starts, oldest)
    high = bisect.bisect(starts, _latest_cut(selection, room - seam, settings)) - 1
    if low > high:
        return None
    return replace(
        selection, unpinned=range(selection.rest, head_end), rest=starts[roundest(low, high)]
    ), seam


def _oldest_media(chat: Chat, floor: int, room: int, settings: ViewSettings) -> int:
    """All chats share vLLM's cache of processed media, so one keeps little of it beyond a few horizons."""
    if (oldest := chat.first_holding(SPARE_MEDIA_SHARE, floor)) > floor:
        num_tokens = min(MEDIA_HORIZONS * (settings.horizon or room), room)
        oldest = min(oldest, chat.first_within(num_tokens, floor=floor))
    # The rest is left for the pin.
    return chat.first_holding(1 - SPARE_MEDIA_SHARE, oldest)


def head_holding(selection: Selection, pin: int) -> tuple[int, int] | None:
    """An early place for a cut that leaves the pinned tokens as they are, and the tokens before it."""
    starts = selection.chat.reply_starts
    ends = starts[bisect.bisect_left(starts, selection.rest) :]
    for end in (ends[2**exponent - 1] for exponent in range(len(ends).bit_length())):
        head = replace(selection, pinned=[*selection.pinned, *range(selection.rest, end)], rest=end)
        if head.pin >= pin:
            return end, head.pin
    return None


def _latest_cut(selection: Selection, room: int, settings: ViewSettings) -> int:
    chat, horizon = selection.chat, settings.horizon
    if horizon is None or (settings.may_truncate and horizon > room // 2):
        least = room // 2
    else:
        # Lengths run a little high, so keep more than the horizon where there is room.
        least = max(horizon, min(horizon * 5 // 4, (horizon + room) // 2))
    needed = [ask.start for ask in (*chat.asks[-1:], chat.task) if ask and ask.start >= selection.rest]
    is_protected = settings.pin == "auto" and settings.overflow != "all"
    return min(chat.first_within(least) - 1, chat.newest.start, *(needed if is_protected else ()))
