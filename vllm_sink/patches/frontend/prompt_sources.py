"""Target: `BaseRenderer.render_chat`, `render_cmpl` and their async forms, to attach a `Source`.

Reason: the engine's input keeps no trace of a chat's messages, from which its pin is found, and the renderer
would truncate to the stream limit before the pin is known.
Retired by: message spans on the engine's input, and a truncation length apart from `max_model_len`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams

from vllm_sink.frontend.admission import Admission, Prompt
from vllm_sink.frontend.source import Source
from vllm_sink.frontend.template_chat import TemplateChat
from vllm_sink.frontend.truncation import defer_truncation
from vllm_sink.patches import wrap


def install() -> None:
    wrap(BaseRenderer, "render_chat", _render_chat)
    wrap(BaseRenderer, "render_chat_async", _render_chat_async)
    wrap(BaseRenderer, "render_cmpl", _render_plain)
    wrap(BaseRenderer, "render_cmpl_async", _render_plain_async)


@contextlib.contextmanager
def _sourcing(
    renderer: BaseRenderer,
    tok_params: TokenizeParams | None,
    conversations: Sequence[Any] = (),
    chat_params: ChatParams | None = None,
) -> Iterator[tuple[TokenizeParams | None, list[Prompt]]]:
    """Gives the parameters to render with, and a list for the rendered prompts."""
    rendered: list[Prompt] = []
    if not (admission := Admission.of(renderer)):
        yield tok_params, rendered
        return
    tok_params, truncation = defer_truncation(renderer, admission.policy, tok_params, bool(conversations))
    with admission.explaining_stream_limit():
        yield tok_params, rendered
    for index, prompt in enumerate(rendered):
        source = Source(truncation=truncation)
        if conversations:
            special = (tok_params or renderer.default_chat_tok_params).add_special_tokens
            salt = prompt.get("cache_salt")
            source.chat = TemplateChat(renderer, conversations[index], chat_params, special, salt)
        source.attach_to(prompt)


def _render_chat(
    original: Callable[..., Any],
    self: BaseRenderer,
    conversations: Sequence[Any],
    chat_params: ChatParams,
    tok_params: TokenizeParams | None = None,
    **kwargs: Any,
) -> Any:
    with _sourcing(self, tok_params, conversations, chat_params) as (tok_params, rendered):
        parsed, rendered[:] = original(self, conversations, chat_params, tok_params, **kwargs)
    return parsed, rendered


async def _render_chat_async(
    original: Callable[..., Any],
    self: BaseRenderer,
    conversations: Sequence[Any],
    chat_params: ChatParams,
    tok_params: TokenizeParams | None = None,
    **kwargs: Any,
) -> Any:
    with _sourcing(self, tok_params, conversations, chat_params) as (tok_params, rendered):
        parsed, rendered[:] = await original(self, conversations, chat_params, tok_params, **kwargs)
    return parsed, rendered


def _render_plain(
    original: Callable[..., Any],
    self: BaseRenderer,
    prompts: Sequence[Any],
    tok_params: TokenizeParams | None = None,
    **kwargs: Any,
) -> list[Prompt]:
    with _sourcing(self, tok_params) as (tok_params, rendered):
        rendered[:] = original(self, prompts, tok_params, **kwargs)
    return rendered


async def _render_plain_async(
    original: Callable[..., Any],
    self: BaseRenderer,
    prompts: Sequence[Any],
    tok_params: TokenizeParams | None = None,
    **kwargs: Any,
) -> list[Prompt]:
    with _sourcing(self, tok_params) as (tok_params, rendered):
        rendered[:] = await original(self, prompts, tok_params, **kwargs)
    return rendered
