"""Where a note of recalled text goes, how long it may be, and which messages it may quote."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_sink.server.view.chat import USER, Chat
from vllm_sink.server.view.ruler import Message
from vllm_sink.server.view.selection import Selection
from vllm_sink.server.view.settings import ViewSettings


class Search(NamedTuple):
    """Among the messages before `ask`. The pinned ones and those from `first_visible` on are in view."""

    text: str
    ask: int
    first_visible: int
    pinned: Sequence[int]
    num_tokens: int
    max_tokens: int
    """The setting, which is the same on every turn. `num_tokens` is what this turn has room for."""


class Note(NamedTuple):
    text: str
    num_tokens: int
    positions: list[int]


Recaller = Callable[[Search], Note | None]


def recall(selection: Selection, settings: ViewSettings, recaller: Recaller) -> Note | None:
    """Nothing after the newest user message counts, so each step of a tool loop gets the same note."""
    chat, window = selection.chat, settings.window
    if not chat.asks or (ask := chat.asks[-1]).start < selection.rest:
        return None
    ask_tokens = chat.count_tail(ask.start, ask.end, selection.reminders)
    num_tokens = min(settings.recall_tokens, settings.most_input - ask_tokens)
    is_all_in_view = chat.first_within(window - ask_tokens, ask.start, selection.rest) == selection.rest
    if num_tokens <= 0 or (is_all_in_view and selection.is_whole):
        return None
    if _would_evict_needed(selection, settings, num_tokens):
        return None
    first_visible = chat.first_within(window - ask_tokens - num_tokens, ask.start, selection.rest)
    text = "\n".join(text for index in ask.indices if chat.kinds[index] == USER for text in chat.texts(index))
    pinned = [*selection.pinned, *selection.reminders]
    return recaller(Search(text, ask.start, first_visible, pinned, num_tokens, settings.recall_tokens))


def _would_evict_needed(selection: Selection, settings: ViewSettings, num_tokens: int) -> bool:
    """A note can come between the answer and a task, tool results or tools that only the window holds."""
    chat, ask = selection.chat, selection.chat.asks[-1]
    starts = [
        start
        for start in (chat.newest.start, chat.task and chat.task.start)
        if start and selection.rest <= start < ask.start
    ]
    if ask.end < len(chat) and chat.moves_preamble:
        starts.append(ask.start)
    return bool(starts) and selection.count_tail(min(starts)) + num_tokens > settings.most_input


def with_note(chat: Chat, messages: Sequence[Message], note: Note) -> list[Message]:
    """`messages` are those to render. The note opens the first text of the newest user messages."""
    ask = chat.asks[-1]
    noted = next(
        chat.messages[index] for index in ask.indices if chat.kinds[index] == USER and chat.texts(index)
    )
    notes = iter([note.text])
    place = next(place for place in reversed(range(len(messages))) if messages[place] is noted)
    return [
        *messages[:place],
        chat.ruler.edit_texts(noted, lambda text: next(notes, "") + text),
        *messages[place + 1 :],
    ]
