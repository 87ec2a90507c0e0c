"""Measure a gpt-oss chat. Harmony has no template: it renders one message after another."""

from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.openai.parser.harmony_utils import render_for_completion

from vllm_sink.frontend.chat import Chat


class HarmonyChat(Chat):
    def __init__(self, messages: Sequence[Any]) -> None:
        super().__init__(messages, has_tools=False)
        preamble = self.messages[: self.num_system_messages]
        self.has_tools = any(getattr(part, "tools", None) for message in preamble for part in message.content)

    def role(self, index: int) -> str:
        return self.messages[index].author.role.value

    def count_head(self, task: int | None) -> int:
        head = self.messages[: self.num_system_messages if task is None else task + 1]
        return len(render_for_completion(head)) - len(render_for_completion([]))

    def count_tail(self, start: int, end: int) -> int:
        return len(render_for_completion(self.messages[start:end]))
