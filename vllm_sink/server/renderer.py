"""The renderer of an engine with the policy on. It notes on each prompt what admission needs to know.

vLLM's engine input keeps no trace of a chat's messages, from which the pin is found, and the stock renderer
would truncate to the stream limit before the pin is known.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams

from vllm_sink.server.admission import Admission, Prompt
from vllm_sink.server.prompt_notes import PromptNotes
from vllm_sink.server.template_chat import TemplateChat
from vllm_sink.server.truncation import defer_truncation


class SinkRenderer(BaseRenderer):
    def render_chat(
        self,
        conversations: Sequence[Any],
        chat_params: ChatParams,
        tok_params: TokenizeParams | None = None,
        **kwargs: Any,
    ) -> Any:
        with self._taking_notes(tok_params, conversations, chat_params) as (tok_params, rendered):
            parsed, rendered[:] = super().render_chat(conversations, chat_params, tok_params, **kwargs)
        return parsed, rendered

    async def render_chat_async(
        self,
        conversations: Sequence[Any],
        chat_params: ChatParams,
        tok_params: TokenizeParams | None = None,
        **kwargs: Any,
    ) -> Any:
        with self._taking_notes(tok_params, conversations, chat_params) as (tok_params, rendered):
            parsed, rendered[:] = await super().render_chat_async(
                conversations, chat_params, tok_params, **kwargs
            )
        return parsed, rendered

    def render_cmpl(
        self, prompts: Sequence[Any], tok_params: TokenizeParams | None = None, **kwargs: Any
    ) -> list[Prompt]:
        with self._taking_notes(tok_params) as (tok_params, rendered):
            rendered[:] = super().render_cmpl(prompts, tok_params, **kwargs)
        return rendered

    async def render_cmpl_async(
        self, prompts: Sequence[Any], tok_params: TokenizeParams | None = None, **kwargs: Any
    ) -> list[Prompt]:
        with self._taking_notes(tok_params) as (tok_params, rendered):
            rendered[:] = await super().render_cmpl_async(prompts, tok_params, **kwargs)
        return rendered

    @contextmanager
    def _taking_notes(
        self,
        tok_params: TokenizeParams | None,
        conversations: Sequence[Any] = (),
        chat_params: ChatParams | None = None,
    ) -> Iterator[tuple[TokenizeParams | None, list[Prompt]]]:
        """Gives the parameters to render with, and a list for the rendered prompts."""
        admission = Admission.of(self)
        assert admission is not None
        rendered: list[Prompt] = []
        tok_params, truncation = defer_truncation(self, admission.policy, tok_params, bool(conversations))
        with admission.explaining_stream_limit():
            yield tok_params, rendered
        for index, prompt in enumerate(rendered):
            notes = PromptNotes(truncation=truncation)
            if conversations:
                special = (tok_params or self.default_chat_tok_params).add_special_tokens
                salt = prompt.get("cache_salt")
                notes.chat = TemplateChat(self, conversations[index], chat_params, special, salt)
            notes.attach_to(prompt)
