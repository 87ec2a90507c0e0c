"""Finds the media among a message's content parts, in the forms of every route."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from vllm_sink.server.message_parts import parts_of
from vllm_sink.server.view.ruler import Message, Messages

Part = dict[str, Any]

# In the order in which vLLM looks for them.
FIELDS = ("image_url", "image_pil", "audio_url", "input_audio", "video_url")
# A stored chat holds this and a digest in place of each item's data.
STORED = "kv-stored-media:"

_TYPES = (None, "input_image", *FIELDS)
_EMBEDDINGS = ("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds")


def field_of(part: Any) -> str | None:
    """The one that holds its media. vLLM ignores the type of a part that has a uuid."""
    if isinstance(part, dict):
        for field in FIELDS:
            if field in part and (part.get("type") in _TYPES or part.get("uuid") is not None):
                return field
    return None


def media_parts(messages: Messages) -> Iterator[Part]:
    return (part for part in _listed_parts(messages) if field_of(part))


def has_embeddings(messages: Messages) -> bool:
    parts = [*_listed_parts(messages), *(message.get("reasoning") for message in messages)]
    return any(
        isinstance(part, dict)
        and (part.get("type") in _EMBEDDINGS or not part.keys().isdisjoint(_EMBEDDINGS))
        for part in parts
    )


def map_media(message: Message, change: Callable[[Part], Part]) -> Message:
    if not any(media_parts([message])):
        return message
    return {**message, "content": [change(part) if field_of(part) else part for part in parts_of(message)]}


def source_of(part: Part) -> Any:
    """A URL, the base64 text of `input_audio`, a PIL image, or None where a uuid stands alone."""
    value = part[field := field_of(part) or ""]
    return value.get(_inner_field(field)) if isinstance(value, dict) else value


def with_source(part: Part, source: Any) -> Part:
    value = part[field := field_of(part) or ""]
    return {**part, field: {**value, _inner_field(field): source} if isinstance(value, dict) else source}


def is_inline(part: Part) -> bool:
    source = source_of(part)
    return isinstance(source, str) and (field_of(part) == "input_audio" or source[:5].lower() == "data:")


def stored_digest(part: Part) -> str | None:
    source = source_of(part)
    return source.removeprefix(STORED) if isinstance(source, str) and source.startswith(STORED) else None


def digest_of(source: str) -> str:
    return hashlib.sha256(source.encode(errors="surrogatepass")).hexdigest()


def _inner_field(field: str) -> str:
    return "data" if field == "input_audio" else "url"


def _listed_parts(messages: Messages) -> Iterator[Any]:
    for message in messages:
        if isinstance(content := message.get("content"), list | tuple):
            yield from content
