"""`--kv-overflow clip`: keep the start and the end of input that is larger than the window.

Old input is clipped as it was when new, so that the chat stays cached.
"""

from collections.abc import Iterable

from vllm_sink.server.view.chat import RESULT, Chat
from vllm_sink.server.view.ruler import Message, Messages, Ruler
from vllm_sink.server.view.settings import ViewSettings

MARKER = "\n[... {:,} characters removed ...]\n"
# No more of a text than this is measured, for each token of the window.
MAX_CHARS_PER_TOKEN = 12
MIN_KEPT_CHARS = 16
MAX_TRIES = 8


def clip_inputs(chat: Chat, inputs: Iterable[range], settings: ViewSettings) -> Chat:
    """The same chat, if all of these inputs fit."""
    ruler = chat.ruler
    clipped: dict[int, Message] = {}

    def chars_to_keep(standing: Messages, reply: Message | None, run: Messages, window: int) -> int | None:
        """Of each text. None if the input fits as it is, or its framing alone is too long."""
        num_chars = min(_longest_text(ruler, run), MAX_CHARS_PER_TOKEN * window)
        num_tokens = ruler.count_tail(standing, reply, _clip(ruler, run, num_chars))
        if num_tokens <= window:
            return num_chars
        for _ in range(MAX_TRIES):
            num_chars = max(num_chars * settings.most_input // num_tokens * 15 // 16, MIN_KEPT_CHARS)
            num_tokens = ruler.count_tail(standing, reply, _clip(ruler, run, num_chars))
            if num_tokens <= settings.most_input or num_chars == MIN_KEPT_CHARS:
                break
        return num_chars if num_tokens <= window else None

    for run in inputs:
        if chat.at_most(run.start, run.stop) + chat.framing > settings.window:
            reply = chat.messages[run.start - 1] if run.start and chat.kinds[run.start] == RESULT else None
            messages = chat.pick(run)
            num_chars = ruler.remember(chars_to_keep, chat.standing, reply, messages, settings.window)
            if num_chars is not None and num_chars < _longest_text(ruler, messages):
                clipped.update(zip(run, _clip(ruler, messages, num_chars), strict=True))
    if not clipped:
        return chat
    return Chat([clipped.get(index, message) for index, message in enumerate(chat.messages)], ruler)


def _clip(ruler: Ruler, messages: Messages, num_chars: int) -> list[Message]:
    def clip(text: str) -> str:
        marker = MARKER.format(len(text) - num_chars)
        if len(text) <= num_chars + len(marker):
            return text
        start, end = num_chars // 2, len(text) - (num_chars - num_chars // 2)
        return text[:start] + marker + text[end:]

    return [ruler.edit_texts(message, clip) for message in messages]


def _longest_text(ruler: Ruler, messages: Messages) -> int:
    return max((len(text) for message in messages for text in ruler.texts(message)), default=0)
