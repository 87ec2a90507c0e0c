"""Where a chat's parts lie among its tokens, found without rendering its history again.

Only the head and the tail of the message list are ever rendered.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any

SYSTEM_ROLES = ("system", "developer")


class Chat(ABC):
    """A rendered chat. A count is None where the renderer gives no way to find it."""

    def __init__(self, messages: Sequence[Any], has_tools: bool) -> None:
        self.messages = list(messages)
        self.has_tools = has_tools

    @abstractmethod
    def role(self, index: int) -> str: ...

    @abstractmethod
    def count_head(self, task: int | None) -> int | None:
        """Tokens of the system prompt and tools, and on through message number `task` if given."""

    @abstractmethod
    def count_tail(self, start: int, end: int) -> int | None:
        """Tokens from message `start` to where an answer to message `end - 1` begins."""

    def pinned_tokens(self, mode: str) -> int | None:
        if mode == "none":
            return 0
        pins_task = mode == "task" or (mode == "auto" and self.has_tools)
        return self.count_head(self.first_user if pins_task else None)

    @cached_property
    def newest_tokens(self) -> int | None:
        start, end = self.newest_span()
        return self.count_tail(start, end) if start < end else None

    def newest_span(self) -> tuple[int, int]:
        """The last message, with the tool results just before it and the system reminders after it.

        A trailing assistant message is an answer under way, not something to be answered.
        """
        end = self._run_start(len(self.messages), ("assistant",))
        start = self._run_start(end, SYSTEM_ROLES)
        if start and self.role(start - 1) != "assistant":
            start = self._run_start(start - 1, ("tool",))
        return max(start, self.num_system_messages), end

    @cached_property
    def num_system_messages(self) -> int:
        count = len(self.messages)
        return next((index for index in range(count) if self.role(index) not in SYSTEM_ROLES), count)

    @cached_property
    def first_user(self) -> int | None:
        return next((index for index in range(len(self.messages)) if self.role(index) == "user"), None)

    @cached_property
    def last_user(self) -> int | None:
        indices = reversed(range(len(self.messages)))
        return next((index for index in indices if self.role(index) == "user"), None)

    def _run_start(self, end: int, roles: Container[str]) -> int:
        while end and self.role(end - 1) in roles:
            end -= 1
        return end
