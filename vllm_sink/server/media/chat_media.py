"""The items of one request's chats: their keys, their sizes, and the tensors of those that are new."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

from fastapi import HTTPException
from vllm import envs
from vllm.exceptions import VLLMError
from vllm.multimodal.hasher import MultiModalHasher
from vllm.renderers import ChatParams

from vllm_sink.server.limits.sizes import MAX_MESSAGE_ITEMS, MAX_UNCUT_ITEMS
from vllm_sink.server.media.downloads import Downloads, is_remote
from vllm_sink.server.media.parts import (
    Part,
    digest_of,
    field_of,
    is_inline,
    map_media,
    media_parts,
    source_of,
    stored_digest,
    with_source,
)
from vllm_sink.server.media.processing import MediaRenderer, Payload, Size
from vllm_sink.server.view.ruler import Measurements, Message, Messages

# No uuid or content gives a hash that starts so, and so no client can put other data under a key.
KEY_PREFIX = "kv:"
# Measuring a cold chat may decode this many times what one prompt can hold.
MAX_LOADS = 4


def _needs_download(part: Part) -> bool:
    """Before it can be identified."""
    return part.get("uuid") is None and is_remote(part)


class ChatMedia:
    def __init__(
        self,
        renderer: MediaRenderer,
        sizes: Measurements,
        params: ChatParams,
        extras: Mapping[str, Any] | None,
        read_stored: Callable[[str], str] | None,
    ) -> None:
        """`read_stored` gives the data that a stored chat keeps under a digest."""
        self._renderer, self._sizes, self._params, self._extras = renderer, sizes, params, extras
        self._read_stored, self._limit = read_stored, renderer.sizes.media_bytes
        self._scope = repr(
            (params.media_io_kwargs, params.mm_processor_kwargs, sorted((extras or {}).items()))
        )
        self._parts: dict[str, Part] = {}
        self._known: dict[str, Size] = {}
        self._loaded_bytes = 0
        self.payloads: dict[str, Payload] = {}
        self._name = secrets.token_hex(16)
        renderer.suppliers[self._name] = self

    def refer(self, messages: Messages) -> list[Message]:
        """The same messages with each item's key, as its uuid, in place of its data."""
        if any(len(list(media_parts([message]))) > MAX_MESSAGE_ITEMS for message in messages):
            problem = f"A message has more than {MAX_MESSAGE_ITEMS} media items, the limit of this server."
            self._renderer.admission.refuse("too_large", problem, "messages")
        inlined = self._download(filter(_needs_download, media_parts(messages)))

        def reference(part: Part) -> Part:
            part = with_source(part, inlined[source_of(part)]) if _needs_download(part) else part
            self._parts.setdefault(key := self._key(part), part)
            return {**part, field_of(part) or "": None, "uuid": key}

        return [map_media(message, reference) for message in messages]

    def num_tokens(self, messages: Messages) -> int:
        """What these messages' items add to the template's tokens. It stops once no request is as long."""
        total = 0
        for part in media_parts(messages):
            if (
                total := total + self._size(part["uuid"]).num_tokens
            ) > self._renderer.model_config.max_model_len:
                break
        return total

    def estimate_tokens(self, messages: Messages) -> int:
        """Decodes nothing. An item that was never measured counts as the mean of the request's others."""
        sizes = [self._sizes.peek(part["uuid"].encode()) for part in media_parts(messages)]
        mean = sum(size.num_tokens for size in self._known.values()) // max(len(self._known), 1)
        return sum(size.num_tokens if size else mean for size in sizes)

    def share(self, message: Message) -> float:
        """Of the media that one prompt may hold."""
        shares = (self._size(part["uuid"]).num_bytes / self._limit for part in media_parts([message]))
        return sum(max(share, 1 / MAX_UNCUT_ITEMS) for share in shares)

    def supplied(self, messages: Messages, cache: Any) -> list[Message]:
        """The messages for vLLM's renderer. This loads what `cache` lacks, and that may be slow."""
        sizes = {part["uuid"]: self._size(part["uuid"]) for part in media_parts(messages)}
        if (total := sum(size.num_bytes for size in sizes.values())) > self._limit:
            self._renderer.admission.refuse_length(
                "too_large",
                f"The chat's media take {total} bytes once processed, and one request may hold {self._limit} "
                "(--mm-processor-cache-gb). A chat is cut to fit where that cannot change the answer, or "
                "where it asks for automatic truncation.",
            )
        if not all(size.is_reusable for size in sizes.values()):
            return self.whole(messages)
        # A prompt that is larger than the cache evicts its own items.
        can_hit = cache and total <= self._renderer.sizes.media_cache_bytes
        for key in sizes.keys() - self.payloads.keys():
            if not (can_hit and cache.is_cached_item(key)):
                self._load(key, is_needed=True)
        return [
            map_media(message, lambda part: {**part, "uuid": f"{self._name}/{part['uuid']}"})
            for message in messages
        ]

    def whole(self, messages: Messages) -> list[Message]:
        """With their data again, for vLLM to decode."""
        return [map_media(message, lambda part: self._with_data(part["uuid"])) for message in messages]

    def _key(self, part: Part) -> str:
        source = source_of(part)
        if part.get("uuid") is not None:
            identity = ["uuid", part["uuid"]]
        elif (digest := self._read_stored and stored_digest(part)) or is_inline(part):
            identity = ["data", digest or digest_of(source), with_source(part, None)[field_of(part) or ""]]
        elif field_of(part) == "image_pil" and source is not None:
            identity = ["pixels", MultiModalHasher.hash_kwargs("sha256", image=source)]
        else:
            # Another connector may fetch it, or else vLLM will say what is wrong with it.
            identity = ["unknown", secrets.token_hex(16)]
        return KEY_PREFIX + digest_of(repr((self._scope, (field_of(part) or "")[:5], identity)))

    def _size(self, key: str) -> Size:
        if key not in self._known:
            self._known[key] = self._sizes.peek(key.encode()) or self._load(key, is_needed=False)
        return self._known[key]

    def _load(self, key: str, is_needed: bool) -> Size:
        renderer = self._renderer
        if not is_needed and self._loaded_bytes > MAX_LOADS * self._limit:
            problem = "The chat has more new media than this server decodes for one request. Send less."
            renderer.admission.refuse("too_large", problem, "messages")
        process = partial(renderer.process_alone, self._with_data(key), self._params, self._extras)
        size, payload = self._refusing_bad_media(partial(renderer.decode_in_turn, process))
        self._sizes.put(key.encode(), size)
        self._loaded_bytes += max(size.num_bytes, self._limit // MAX_UNCUT_ITEMS)
        # A chat is measured from its end, so the first items that are loaded are those of the prompt.
        if payload and (is_needed or self._loaded_bytes <= self._limit):
            self.payloads[key] = payload
        return size

    def _with_data(self, key: str) -> Part:
        part = self._parts[key]
        if self._read_stored and (digest := stored_digest(part)):
            return with_source(part, self._read_stored(digest))
        if source_of(part) is None:
            problem = (
                "A media item has no data, and this server does not hold any under its uuid. Send its data."
            )
            self._renderer.admission.refuse("bad_argument", problem, "messages")
        return self._refusing_bad_media(partial(self._downloads.inline, part)) if is_remote(part) else part

    def _download(self, parts: Iterable[Part]) -> dict[str, str]:
        """A data URL for each other URL."""
        remote = {source_of(part): part for part in parts}
        if not remote:
            return {}
        with ThreadPoolExecutor(envs.VLLM_MEDIA_LOADING_THREAD_COUNT) as threads:
            inlined = self._refusing_bad_media(
                lambda: list(threads.map(self._downloads.inline, remote.values()))
            )
        return dict(zip(remote, map(source_of, inlined), strict=True))

    @cached_property
    def _downloads(self) -> Downloads:
        return Downloads(self._renderer.model_config)

    def _refusing_bad_media(self, load: Callable[[], Any]) -> Any:
        try:
            return load()
        except (VLLMError, HTTPException, CancelledError):
            raise
        except Exception as error:  # Each decoder and processor has errors of its own.
            self._renderer.admission.refuse("bad_argument", f"Cannot read a media item: {error}", "messages")
