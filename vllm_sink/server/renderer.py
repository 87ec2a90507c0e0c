"""The renderer of an engine with the policy on. It renders a chat's view, and takes notes for admission.

vLLM's engine input keeps no trace of a chat's messages, and the stock renderer would truncate to the stream
limit before the pin is known.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from vllm.renderers import ChatParams, TokenizeParams

from vllm_sink.server.media.chat_media import ChatMedia
from vllm_sink.server.media.parts import has_embeddings, media_parts
from vllm_sink.server.media.processing import MediaRenderer, NotCached
from vllm_sink.server.message_parts import listed
from vllm_sink.server.options import RequestOptions
from vllm_sink.server.prompt_notes import Chooser, Prompt, PromptNotes
from vllm_sink.server.recall.history import SentHistory
from vllm_sink.server.recall.note import Recall
from vllm_sink.server.system_merging import Merge, merge_of
from vllm_sink.server.template_ruler import TemplateRuler, without_positions
from vllm_sink.server.truncation import Truncation, defer_truncation, is_automatic
from vllm_sink.server.view.chat import Chat
from vllm_sink.server.view.choice import choose_view
from vllm_sink.server.view.recall import Note, Search
from vllm_sink.server.view.ruler import Measurements, serialize
from vllm_sink.server.view.view import View

Arguments = tuple[list[Any], ChatParams, TokenizeParams | None]


@dataclass(frozen=True)
class ChatCall:
    """What a route knows about the chat that it is rendering, and vLLM does not pass on to the renderer."""

    options: RequestOptions = field(default_factory=RequestOptions)
    only_counts: bool = False
    merge_system: Merge | None = None


_call: ContextVar[ChatCall] = ContextVar("chat_call", default=ChatCall())  # noqa: B039


@contextmanager
def calling(call: ChatCall) -> Iterator[None]:
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)


class SinkRenderer(MediaRenderer):
    @cached_property
    def measurements(self) -> Measurements:
        return Measurements()

    def view_chooser(self, chat: Chat, options: RequestOptions, cache_salt: object) -> Chooser:
        def recall(search: Search) -> Note | None:
            history = options.history_of(chat) if options.history_of else SentHistory(chat, cache_salt)
            return self._recall.note(history, search)

        return partial(choose_view, chat, recaller=recall)

    @cached_property
    def _recall(self) -> Recall:
        return Recall(self.get_tokenizer())

    def render_chat(
        self,
        conversations: Sequence[Any],
        chat_params: ChatParams,
        tok_params: TokenizeParams | None = None,
        **kwargs: Any,
    ) -> Any:
        chats = _Chats(self, conversations, chat_params, tok_params, kwargs)
        chats.choose_views()
        parsed, prompts = chats.render(chats.views)
        return parsed, chats.noted(prompts)

    async def render_chat_async(
        self,
        conversations: Sequence[Any],
        chat_params: ChatParams,
        tok_params: TokenizeParams | None = None,
        **kwargs: Any,
    ) -> Any:
        chats = _Chats(self, conversations, chat_params, tok_params, kwargs)
        parsed, prompts = await chats.render_async()
        return parsed, chats.noted(prompts)

    def render_cmpl(
        self, prompts: Sequence[Any], tok_params: TokenizeParams | None = None, **kwargs: Any
    ) -> list[Prompt]:
        tok_params, truncation = defer_truncation(self, self.admission.policy, tok_params, is_chat=False)
        with self.admission.explaining_stream_limit():
            return _noted(super().render_cmpl(prompts, tok_params, **kwargs), truncation)

    async def render_cmpl_async(
        self, prompts: Sequence[Any], tok_params: TokenizeParams | None = None, **kwargs: Any
    ) -> list[Prompt]:
        tok_params, truncation = defer_truncation(self, self.admission.policy, tok_params, is_chat=False)
        with self.admission.explaining_stream_limit():
            return _noted(await super().render_cmpl_async(prompts, tok_params, **kwargs), truncation)


def _noted(prompts: list[Prompt], truncation: Truncation | None) -> list[Prompt]:
    for prompt in prompts:
        PromptNotes(truncation=truncation).attach_to(prompt)
    return prompts


class _Chats:
    """The chats of one call of the renderer."""

    def __init__(
        self,
        renderer: SinkRenderer,
        conversations: Sequence[Any],
        chat_params: ChatParams,
        tok_params: TokenizeParams | None,
        kwargs: dict[str, Any],
    ) -> None:
        self._renderer, self._chat_params, self._kwargs = renderer, chat_params, kwargs
        self._conversations = list(map(listed, conversations))
        self._call = _call.get()
        admission = renderer.admission
        self._settings = admission.view_settings(self._call.options, is_automatic(renderer, tok_params))
        self._tok_params, self._truncation = defer_truncation(renderer, admission.policy, tok_params, True)
        self._choosers: list[Chooser | None] = []
        self.views: list[View | None] = []
        self._media: ChatMedia | None = None
        if renderer.mm_processor and any(map(_has_media, self._conversations)):
            extras, read_stored = kwargs.get("prompt_extras"), self._call.options.read_media
            self._media = ChatMedia(renderer, renderer.measurements, chat_params, extras, read_stored)
        self._stock: Any = super(SinkRenderer, renderer)

    def choose_views(self) -> None:
        self._choosers = list(map(self._chooser, self._conversations))
        self.views = [choose and choose(self._settings) for choose in self._choosers]

    def render(self, views: Sequence[View | None]) -> Any:
        with self._rendering():
            try:
                return self._stock.render_chat(*self._arguments(views), **self._kwargs)
            except NotCached:
                return self._stock.render_chat(*self._arguments(views, trusts_cache=False), **self._kwargs)

    async def render_async(self) -> Any:
        def prepare() -> Arguments:
            self.choose_views()
            return self._arguments(self.views)

        num_bytes = 0 if self._media else len(serialize(self._conversations))
        run = partial(self._renderer.run_off_loop, num_chars=num_bytes, has_media=bool(self._media))
        with self._rendering():
            try:
                return await self._stock.render_chat_async(*await run(prepare), **self._kwargs)
            except NotCached:
                arguments = await run(partial(self._arguments, self.views, trusts_cache=False))
                return await self._stock.render_chat_async(*arguments, **self._kwargs)

    def noted(self, prompts: list[Prompt]) -> list[Prompt]:
        for prompt, view, choose in zip(prompts, self.views, self._choosers, strict=True):
            lacks_view = view is None and not self._call.only_counts
            PromptNotes(view, choose, self._render_again, self._truncation, lacks_view).attach_to(prompt)
        return prompts

    @contextmanager
    def _rendering(self) -> Iterator[None]:
        with self._renderer.admission.explaining_stream_limit():
            yield
        if self._media:
            # The prompt has the tensors now, and a view lives until its answer ends.
            self._media.payloads = {}

    def _arguments(self, views: Sequence[View | None], trusts_cache: bool = True) -> Arguments:
        cache = None
        if self._media and trusts_cache:
            cache = self._renderer.media_cache(self._kwargs.get("skip_mm_cache", False))
        chats = [
            self._messages(view, sent, cache) for view, sent in zip(views, self._conversations, strict=False)
        ]
        is_changed = any(view and view.is_changed for view in views)
        return (
            chats,
            without_positions(self._chat_params) if is_changed else self._chat_params,
            self._tok_params,
        )

    def _chooser(self, messages: list[Any]) -> Chooser | None:
        renderer = self._renderer
        if self._call.only_counts or (renderer.mm_processor and has_embeddings(messages)):
            return None
        cache_salt = (self._kwargs.get("prompt_extras") or {}).get("cache_salt")
        ruler = TemplateRuler(
            renderer,
            renderer.measurements,
            self._chat_params,
            (self._tok_params or renderer.default_chat_tok_params).add_special_tokens,
            cache_salt,
            self._call.merge_system or merge_of(renderer, self._chat_params, messages),
            self._media,
        )
        chat = Chat(self._media.refer(messages) if self._media else messages, ruler)
        return renderer.view_chooser(chat, self._call.options, cache_salt)

    def _messages(self, view: View | None, sent: list[Any], cache: Any) -> list[Any]:
        media = self._media
        if view is None:
            messages = (self._call.merge_system or list)(sent)
            if not media or has_embeddings(messages):
                return messages
            # They are only counted, which an agent may ask for on every turn.
            return media.supplied(media.refer(messages), cache)
        messages = view.sent.ruler.as_rendered(view.messages)
        if not media:
            return messages
        # Without a pin, the renderer may have refused the references.
        return media.whole(messages) if view.pin is None else media.supplied(messages, cache)

    def _render_again(self, view: View) -> Prompt:
        _, (prompt,) = self.render([view])
        return prompt


def _has_media(messages: list[Any]) -> bool:
    return any(media_parts(messages))
