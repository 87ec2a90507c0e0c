"""A chat's messages as they are searched: in parts, each with its speaker and its place in the chat."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from vllm_sink.server.view.ruler import Messages, Ruler, serialize

_SPEAKERS = {"user": "User", "assistant": "Assistant", "system": "System", "developer": "System"}
_BREAKS = [re.compile(pattern) for pattern in (r"\n|[.!?]\s|[。！？]", r"\s|[，、；]")]  # noqa: RUF001
_SURROGATE = re.compile("[\ud800-\udfff]")


class Entry(NamedTuple):
    position: int
    speaker: str
    text: str


class History(Protocol):
    """The messages of one chat. A position counts in its own list, which may hold more than was rendered."""

    def position(self, index: int) -> int:
        """Of a message of the chat that is being rendered."""

    def prefixes(self, end: int) -> Iterator[tuple[bytes, int]]:
        """Keys and ends of the messages before `end`, then of shorter lists that earlier turns may have had.

        Keys are equal only for equal messages of one tenant.
        """

    def read(self, start: int, end: int) -> Iterator[Entry]: ...


class SentHistory:
    """The messages of a request."""

    # Digests are chained over this many messages, which is also as far back as an earlier turn is looked for.
    STRETCH = 128

    def __init__(self, messages: Messages, ruler: Ruler, cache_salt: object) -> None:
        self._messages, self._ruler, self._cache_salt = messages, ruler, cache_salt

    def position(self, index: int) -> int:
        return index

    def prefixes(self, end: int) -> Iterator[tuple[bytes, int]]:
        step, chain = self.STRETCH, [_digest(b"", repr(self._cache_salt))]
        for start in range(0, end - step + 1, step):
            chain.append(_digest(chain[-1], self._messages[start : start + step]))
        for count in range(end, max(end - step, 0), -1):
            yield _digest(chain[count // step], self._messages[count - count % step : count]), count

    def read(self, start: int, end: int) -> Iterator[Entry]:
        return entries(self._ruler, zip(range(start, end), self._messages[start:end], strict=True))


def entries(ruler: Ruler, messages: Iterator[tuple[int, object]]) -> Iterator[Entry]:
    for position, message in messages:
        speaker = _SPEAKERS.get(ruler.role(message), "Tool")
        for text in (*ruler.texts(message), *ruler.calls(message)):
            if text.strip():
                yield Entry(position, speaker, text if text.isascii() else _SURROGATE.sub("\ufffd", text))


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
