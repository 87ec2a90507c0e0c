"""What admission must know of a prompt beyond its tokens. It travels on vLLM's engine input."""

from dataclasses import dataclass
from typing import Any

from vllm_sink.server.chat import Chat
from vllm_sink.server.truncation import Truncation

_KEY = "kv_policy_notes"


@dataclass
class PromptNotes:
    chat: Chat | None = None
    truncation: Truncation | None = None
    default_max_tokens: int | None = None
    """Set for an HTTP request that gave none, which vLLM's handlers fill with all of the stream limit."""

    @staticmethod
    def of(prompt: dict[str, Any]) -> "PromptNotes":
        return prompt.get(_KEY) or PromptNotes()

    def attach_to(self, prompt: dict[str, Any]) -> None:
        prompt[_KEY] = self
