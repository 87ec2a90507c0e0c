"""Measure a gpt-oss chat. Harmony has no template: it renders one message after another."""

from collections.abc import Callable, Sequence

from openai_harmony import Message as HarmonyMessage
from openai_harmony import Role, TextContent
from vllm.entrypoints.openai.parser.harmony_utils import auto_drop_analysis_messages, render_for_completion

from vllm_sink.server.view.ruler import Message, Messages, Ruler


class HarmonyRuler(Ruler):
    def role(self, message: Message) -> str:
        return message.author.role.value

    def calls_tools(self, message: Message) -> bool:
        return message.author.role == Role.ASSISTANT and message.recipient is not None

    def say(self, role: str, text: str) -> Message:
        message = HarmonyMessage.from_role_and_content(Role(role), text)
        return message.with_channel("final") if role == "assistant" else message

    def texts(self, message: Message) -> list[str]:
        is_reasoning = message.author.role == Role.ASSISTANT and message.channel == "analysis"
        return [] if is_reasoning or self.calls_tools(message) else _texts(message)

    def calls(self, message: Message) -> list[str]:
        if not self.calls_tools(message):
            return []
        return [f"{message.recipient.removeprefix('functions.')}({''.join(_texts(message))})"]

    def edit_texts(self, message: Message, edit: Callable[[str], str]) -> Message:
        content = [
            TextContent(text=edit(part.text)) if isinstance(part, TextContent) else part
            for part in message.content
        ]
        return message.model_copy(update={"content": content})

    def gathered_roles(self, standing: Messages, roles: Sequence[str]) -> list[str]:
        return []

    def count(self, messages: Messages) -> int:
        return len(render_for_completion(list(messages)))

    def count_preamble(self, messages: Messages, has_later_user: bool) -> int:
        return self.count_head(messages, has_later_user)

    def count_head(self, messages: Messages, has_later_user: bool) -> int:
        """Reasoning counts even where a later reply drops it, so that the pin is never short."""
        return self.count(messages) - self.count([])

    def count_tail(self, standing: Messages, reply: Message | None, messages: Messages) -> int:
        return self.count(messages)

    def lengths(
        self, standing: Messages, before: Messages, messages: Messages, is_last: bool, has_later_user: bool
    ) -> list[int]:
        later = [self.say("assistant", "")] if has_later_user else []
        kept = set(map(id, auto_drop_analysis_messages([*messages, *later])))
        ending = self.count([])
        lengths = [self.count([message]) - ending if id(message) in kept else 0 for message in messages]
        lengths[0] += 0 if before else self.count(standing) - ending
        lengths[-1] += ending if is_last else 0
        return lengths


def _texts(message: Message) -> list[str]:
    return [part.text for part in message.content if isinstance(part, TextContent)]
