"""A chat's messages as they are searched: in parts, each with its speaker and its place in the chat."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from vllm_sink.server.view.chat import Chat
from vllm_sink.server.view.ruler import serialize

_SPEAKERS = {"user": "User", "assistant": "Assistant", "system": "System", "developer": "System"}
_BREAKS = [re.compile(pattern) for pattern in (r"\n|[.!?]\s|[。！？]", r"\s|[，、；]")]  # noqa: RUF001
_SURROGATE = re.compile("[\ud800-\udfff]")


class Entry(NamedTuple):
    position: int
    speaker: str
    text: str


class History(Protocol):
    """The messages of one chat. A position counts in its own list, which may hold more than was rendered."""

    def positions(self, indices: Sequence[int]) -> list[list[int]]:
        """Of each of these messages of the chat that is being rendered, which are in ascending order."""

    def prefixes(self, end: int) -> Iterator[tuple[object, int]]:
        """Keys and ends of ever shorter starts of the chat, up to `end`. Earlier turns searched some of them.

        Keys are equal only for equal messages of one tenant.
        """

    def read(self, start: int, end: int) -> Iterator[Entry]:
        """Without the standing instructions."""


class SentHistory:
    """The messages of a request."""

    # Digests are chained over this many messages, which is also as far back as an earlier turn is looked for.
    STRETCH = 128

    def __init__(self, chat: Chat, cache_salt: object) -> None:
        self._chat, self._cache_salt = chat, cache_salt

    def positions(self, indices: Sequence[int]) -> list[list[int]]:
        return [[index] for index in indices]

    def prefixes(self, end: int) -> Iterator[tuple[object, int]]:
        messages, step, chain = self._chat.messages, self.STRETCH, [_digest(b"", repr(self._cache_salt))]
        for start in range(0, end - step + 1, step):
            chain.append(_digest(chain[-1], messages[start : start + step]))
        for count in range(end, max(end - step, 0), -1):
            yield _digest(chain[count // step], messages[count - count % step : count]), count

    def read(self, start: int, end: int) -> Iterator[Entry]:
        ruler = self._chat.ruler
        for index in range(max(start, self._chat.num_standing), end):
            message = self._chat.messages[index]
            yield from entries(index, ruler.role(message), [*ruler.texts(message), *ruler.calls(message)])


def entries(position: int, role: str, texts: list[str]) -> Iterator[Entry]:
    for text in filter(str.strip, texts):
        yield Entry(
            position, _SPEAKERS.get(role, "Tool"), text if text.isascii() else _SURROGATE.sub("\ufffd", text)
        )


def split(text: str, num_bytes: int) -> Iterator[str]:
    """Parts of up to about that size. Where they can, they end after a sentence, or else a word."""
    size, start = max(num_bytes * len(text) // len(text.encode()), 2), 0
    while len(text) - start > size:
        ends = (
            [found.end() for found in each.finditer(text, start + size // 3, start + size)]
            for each in _BREAKS
        )
        end = next((found[-1] for found in ends if found), start + size)
        yield text[start:end]
        start = end
    yield text[start:]


def _digest(earlier: bytes, value: object) -> bytes:
    return hashlib.sha256(earlier + serialize(value)).digest()
