"""Measure a chat by rendering a few of its messages with marks in them.

No template is parsed and none is known by name. Counting up to a mark, where comparing with the real prompt
would be simpler, keeps the pin whole when a template prints the time.
"""

import bisect
import functools
import itertools
import json
import operator
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams

from vllm_sink.policy import MIN_DEFAULT_STREAM_LIMIT
from vllm_sink.server.media.chat_media import ChatMedia
from vllm_sink.server.media.parts import map_media, media_parts
from vllm_sink.server.message_parts import (
    calls_of,
    copied,
    edited,
    parts_of,
    text_of,
    texts_of,
    with_function,
    with_parts,
)
from vllm_sink.server.system_merging import Merge
from vllm_sink.server.view.ruler import Measurements, Message, Messages, Ruler, Unmeasurable

# Renderers give text, or token ids where they have no template (Mistral's tokenizers).
Rendering = str | list[int]

# No message can hold it; its fixed ends make every replica count alike.
_MARK = f"qzx{secrets.token_hex(6)}n{{}}xzq"
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_USER, _REPLY = {"role": "user", "content": "."}, {"role": "assistant", "content": "."}
# Each rendering repeats the tools and instructions, so one request may print only so much in all.
_CHARS_PER_TOKEN_OF_LIMIT, _RENDERING_COST = 2**10, 2**14
# Cohere's renderer looks these up by a message's place in the list, which a cut changes.
_BY_POSITION = ("_messages_citations", "_tool_message_v2_content")


class TemplateRuler(Ruler):
    def __init__(
        self,
        renderer: BaseRenderer,
        measurements: Measurements,
        params: ChatParams,
        add_special_tokens: bool,
        cache_salt: str | None,
        merge_system: Merge | None,
        media: ChatMedia | None = None,
    ) -> None:
        """With `media`, the messages hold its references."""
        self._media = media
        self._renderer = renderer
        self._params = without_positions(params)
        self._add_special_tokens = add_special_tokens
        self._cache_salt = cache_salt
        self._merge_system = merge_system or list
        self._chars_left = _CHARS_PER_TOKEN_OF_LIMIT * max(
            renderer.model_config.max_model_len, MIN_DEFAULT_STREAM_LIMIT
        )
        super().__init__(measurements, (self._params, add_special_tokens, cache_salt, merge_system))

    def as_rendered(self, messages: Messages) -> list[Message]:
        return self._merge_system(messages)

    def count_items(self, messages: Messages) -> int:
        return len(list(media_parts(messages))) if self._media else 0

    def media_share(self, message: Message) -> float:
        return self._media.share(message) if self._media else 0

    def role(self, message: Message) -> str:
        return message["role"]

    def calls_tools(self, message: Message) -> bool:
        return bool(message.get("tool_calls") or message.get("function_call"))

    def say(self, role: str, text: str) -> Message:
        return {"role": role, "content": text}

    def texts(self, message: Message) -> list[str]:
        return texts_of(message)

    def calls(self, message: Message) -> list[str]:
        return calls_of(message)

    def edit_texts(self, message: Message, edit: Callable[[str], str]) -> Message:
        return with_parts(message, [edited(part, edit) for part in parts_of(message)])

    def gathered_roles(self, standing: Messages, roles: Sequence[str]) -> list[str]:
        later = [self.say(role, _MARK.format(number)) for number, role in enumerate(roles, 1)]
        reply = self.say("assistant", _MARK.format(0))
        _, marks = self._split([*standing, _USER, reply, *later, _USER, reply, _USER])
        if marks.count(0) != 2:
            raise Unmeasurable
        in_place = list(itertools.takewhile(bool, marks[marks.index(0) + 1 :]))
        return [role for number, role in enumerate(roles, 1) if number not in in_place]

    def count(self, messages: Messages) -> int:
        num_media = self._media.estimate_tokens(messages) if self._media else 0
        return self._count_all(self._render(messages), self._add_special_tokens) + num_media

    def count_preamble(self, messages: Messages, has_later_user: bool) -> int:
        return self._count_through([*messages, self.say("user", _MARK.format(0))], has_later_user)

    def count_head(self, messages: Messages, has_later_user: bool) -> int:
        # Some templates leave a kind of message out, so all that follow the last user's or reply are marked.
        roles = [message["role"] for message in messages]
        start = max(
            (index + (role != "user") for index, role in enumerate(roles) if role in ("user", "assistant")),
            default=0,
        )
        marked = [_marked(message, 0) for message in messages[start:]]
        return self._count_through([*messages[:start], *marked], has_later_user)

    def count_tail(self, standing: Messages, reply: Message | None, messages: Messages) -> int:
        for marked in _marked_replies(reply):
            pieces, marks = self._split([*standing, _USER, marked, *(messages or [_USER])])
            if marks:
                return self._count(pieces[-1]) + self._count_media(messages)
        raise Unmeasurable

    def lengths(
        self, standing: Messages, before: Messages, messages: Messages, is_last: bool, has_later_user: bool
    ) -> list[int]:
        """Mark number n + 1 ends message n. A message whose mark is not printed counts with the next."""
        if before:
            before = [*before[:-1], _marked(before[-1], 0)]
        after = [_REPLY, _USER] if has_later_user else []
        pieces, marks = self._split([*standing, *before, *_all_marked(messages), *after])
        if before and 0 not in marks:
            if len(before) == 1:
                raise Unmeasurable
            return self.lengths(standing, [_USER], messages, is_last, has_later_user)
        if before:
            pieces, marks = pieces[marks.index(0) :], marks[marks.index(0) :]
        lengths, done = [self._count_media([message]) for message in messages], 0
        if lengths and not before:
            lengths[0] += self._count_media(standing)
        for piece, mark in zip(pieces, [*marks, len(messages)], strict=True):
            if mark and lengths and (is_last or done < len(messages)):
                lengths[max(mark, done) - 1] += self._count(piece)
            done = max(done, mark)
        return lengths

    def _count_through(self, messages: Messages, has_later_user: bool) -> int:
        pieces, marks = self._split([*messages, *([_REPLY, _USER] if has_later_user else [])])
        if not marks:
            raise Unmeasurable
        head = functools.reduce(operator.add, pieces[:-1])
        return self._count(head, self._add_special_tokens) + self._count_media(messages)

    def _count_media(self, messages: Messages) -> int:
        return self._media.num_tokens(messages) if self._media else 0

    def _split(self, messages: Messages) -> tuple[Sequence[Rendering], list[int]]:
        """What lies between the marks, and their numbers."""
        rendering = self._render(messages)
        if isinstance(rendering, str):
            parts = _MARKS.split(rendering)
            return parts[::2], list(map(int, parts[1::2]))
        # A mark is letters and digits, which every vocabulary spells as themselves.
        tokens = self._renderer.get_tokenizer().convert_ids_to_tokens(rendering, skip_special_tokens=False)
        spellings = [token if isinstance(token, str) else token.decode("latin-1") for token in tokens]
        ends = list(itertools.accumulate(map(len, spellings)))
        pieces, marks, start = [], [], 0
        for mark in _MARKS.finditer("".join(spellings)):
            pieces.append(rendering[start : bisect.bisect_left(ends, mark.start()) + 1])
            marks.append(int(mark[1]))
            start = bisect.bisect(ends, mark.end())
        return [*pieces, rendering[start:]], marks

    def _render(self, messages: Messages) -> Rendering:
        params = self._params
        if messages[-1]["role"] != "assistant" and params.chat_template_kwargs.get("continue_final_message"):
            options = {"add_generation_prompt": True, "continue_final_message": False}
            params = replace(params, chat_template_kwargs=params.chat_template_kwargs | options)
        if self._media and self._renderer.is_mistral_tokenizer:
            # It would decode each item.
            messages = [map_media(message, lambda _: {"type": "text", "text": ""}) for message in messages]
        try:
            _, prompt = self._renderer.render_messages(self.as_rendered(list(map(copied, messages))), params)
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unmeasurable from error
        rendering = prompt.get("prompt_token_ids") or prompt["prompt"]
        self._chars_left -= _RENDERING_COST + len(rendering)
        if self._chars_left < 0:
            problem = (
                "The chat takes more work to measure than this server allows. Send fewer messages or tools."
            )
            self._renderer.admission.refuse("too_large", problem, "messages")
        return rendering

    def _count(self, rendering: Rendering, add_special_tokens: bool = False) -> int:
        """A text that is far longer than any request may be is counted only until that is clear."""
        limit = size = self._renderer.model_config.max_model_len
        while (count := self._count_all(rendering[: (size := 2 * size)], add_special_tokens)) <= limit:
            if size >= len(rendering):
                break
        return count

    def _count_all(self, rendering: Rendering, add_special_tokens: bool) -> int:
        if not isinstance(rendering, str):
            return len(rendering)
        params = TokenizeParams(max_total_tokens=None, add_special_tokens=add_special_tokens)
        extras = {"cache_salt": self._cache_salt}
        (tokenized,) = self._renderer.render_cmpl([{"prompt": rendering}], params, prompt_extras=extras)
        return len(tokenized["prompt_token_ids"])


def without_positions(params: ChatParams) -> ChatParams:
    """The messages themselves hold the same tool results, as text."""
    kwargs = {name: value for name, value in params.chat_template_kwargs.items() if name not in _BY_POSITION}
    return replace(params, chat_template_kwargs=kwargs)


def _marked(message: Message, number: int) -> Message:
    """The mark goes before any white space at the end, which a template may trim."""

    def mark(text: str) -> str:
        stripped = text.rstrip()
        return stripped + _MARK.format(number) + text[len(stripped) :]

    *parts, last = parts_of(message)
    ending = [edited(last, mark)] if text_of(last) is not None else [last, {"type": "text", "text": mark("")}]
    return with_parts(message, [*parts, *ending])


def _all_marked(messages: Messages) -> Iterator[Message]:
    """Text beside a tool call can make a template leave the call out, so its end is marked in its result."""
    follows_call = False
    for number, message in enumerate(messages, 1):
        if message.get("tool_calls"):
            yield message
        else:
            first, *others = parts_of(marked := _marked(message, number))
            start = _MARK.format(number - 1) if follows_call else ""
            yield with_parts(marked, [edited(first, start.__add__), *others])
        follows_call = bool(message.get("tool_calls"))


def _marked_replies(reply: Message | None) -> Iterator[Message]:
    """What may stand for `reply`: tool results need their calls, which not all templates print."""
    mark = _MARK.format(0)
    if not (calls := reply and reply.get("tool_calls")):
        yield {"role": "assistant", "content": mark}
        return
    marked = [with_function(call, arguments=json.dumps({"mark": mark})) for call in calls]
    yield {"role": "assistant", "content": "", "tool_calls": marked}
    yield {"role": "assistant", "content": mark, "tool_calls": marked}
