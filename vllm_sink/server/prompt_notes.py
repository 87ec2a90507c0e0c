"""What admission must know of a prompt beyond its tokens, and what it decides. Both travel on the prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_sink.server.truncation import Truncation
from vllm_sink.server.view.settings import ViewSettings
from vllm_sink.server.view.view import View

Prompt = dict[str, Any]
Chooser = Callable[[ViewSettings], View]

_KEY = "kv_policy_notes"


class Admitted(NamedTuple):
    pin: int
    """As asked for. Above the ceiling it is admitted only if the request ends before any of it is evicted."""
    max_tokens: int
    num_prompt: int
    num_cut: int
    """Tokens that were sent, and are not in the prompt."""


@dataclass
class PromptNotes:
    view: View | None = None
    choose: Chooser | None = None
    render: Callable[[View], Prompt] | None = None
    """These two give the same chat another view."""
    truncation: Truncation | None = None
    has_embeddings: bool = False
    """Among a chat's content parts. They cannot be measured apart, so such a chat gets no view."""
    num_truncated: int = 0
    admitted: Admitted | None = None
    """Set for an HTTP request, whose handler replaces an omitted `max_tokens` before the engine sees it."""

    @staticmethod
    def of(prompt: Prompt) -> "PromptNotes":
        return prompt.get(_KEY) or PromptNotes()

    def attach_to(self, prompt: Prompt) -> None:
        prompt[_KEY] = self
