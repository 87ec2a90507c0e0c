"""What the view needs from a renderer: to read, write and measure its kind of message."""

import hashlib
import io
import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cachetools import LRUCache

Message = Any
Messages = Sequence[Message]
T = TypeVar("T")

SYSTEM_ROLES = ("system", "developer")


class Unmeasurable(Exception):
    """The renderer refuses a shortened chat, or does not show where a message ends."""


class Measurements:
    """Those of earlier requests, by a digest of all that they depend on. A chat's next turn repeats most."""

    CAPACITY = 2**17

    def __init__(self) -> None:
        self._values: LRUCache[bytes, Any] = LRUCache(self.CAPACITY)
        self._lock = threading.Lock()

    def get(self, key: bytes, measure: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                return self._values[key]
        self.put(key, value := measure())
        return value

    def peek(self, key: bytes) -> Any:
        with self._lock:
            return self._values.get(key)

    def put(self, key: bytes, value: object) -> None:
        with self._lock:
            self._values[key] = value


class Ruler(ABC):
    """Measures in tokens, by rendering a few messages at a time.

    `standing` is the system messages that open a chat. `has_later_user` says whether the whole chat has a
    user message after the given ones: templates move the tools, and drop reasoning, by that.
    """

    def __init__(self, measurements: Measurements, scope: object) -> None:
        """`scope` is all but the messages that rendering depends on, and the tenant."""
        self._measurements = measurements
        self._scope = hashlib.sha256(repr(scope).encode(errors="surrogatepass")).digest()

    def remember(self, measure: Callable[..., T], *arguments: object, **named: object) -> T:
        key = hashlib.sha256(self._scope + serialize((measure.__name__, arguments, named))).digest()
        return self._measurements.get(key, lambda: measure(*arguments, **named))

    def as_rendered(self, messages: Messages) -> list[Message]:
        """What the renderer must be given to print these messages as it would in the whole chat."""
        return list(messages)

    def count_items(self, messages: Messages) -> int:
        """Their images, videos and audio clips."""
        return 0

    def media_share(self, message: Message) -> float:
        """How much its items take of the media that one prompt may hold."""
        return 0

    @abstractmethod
    def role(self, message: Message) -> str: ...

    @abstractmethod
    def calls_tools(self, message: Message) -> bool: ...

    @abstractmethod
    def say(self, role: str, text: str) -> Message: ...

    @abstractmethod
    def texts(self, message: Message) -> list[str]: ...

    @abstractmethod
    def calls(self, message: Message) -> list[str]:
        """Its tool calls, as text to search."""

    @abstractmethod
    def edit_texts(self, message: Message, edit: Callable[[str], str]) -> Message:
        """A copy, with each text of its content edited."""

    @abstractmethod
    def gathered_roles(self, standing: Messages, roles: Sequence[str]) -> Sequence[str]:
        """Those of these roles whose later system messages are not printed in their place."""

    @abstractmethod
    def count(self, messages: Messages) -> int:
        """The prompt that these messages make. Items that no other method has measured are estimated."""

    @abstractmethod
    def count_preamble(self, messages: Messages, has_later_user: bool) -> int:
        """Up to the text of a user message that follows these."""

    @abstractmethod
    def count_head(self, messages: Messages, has_later_user: bool) -> int:
        """Through the text of the last of these."""

    @abstractmethod
    def count_tail(self, standing: Messages, reply: Message | None, messages: Messages) -> int:
        """From the end of a reply, through these messages, to where the answer begins.

        The reply is given where the messages start with the results of its tool calls.
        """

    @abstractmethod
    def lengths(
        self, standing: Messages, before: Messages, messages: Messages, is_last: bool, has_later_user: bool
    ) -> Sequence[int]:
        """Each message, from the end of the one before it. They may be a token or so too long.

        `before` stands for the earlier messages. Without it, the first length includes all that comes before;
        with `is_last`, the last includes all that comes after.
        """


def serialize(value: object) -> bytes:
    """Equal values give equal bytes, and there are at least as many as their texts have."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    # Otherwise a repeated object is written once.
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()
