"""Processes one item by itself, and later hands the result to vLLM as if its processor cache had it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from vllm.multimodal.cache.base import MultiModalCache
from vllm.multimodal.processing import BaseMultiModalProcessor
from vllm.renderers import ChatParams, TokenizeParams

from vllm_sink.server.limits.renderer import LimitedRenderer
from vllm_sink.server.media.parts import Part

# An item's tensors, and how the prompt changes for it.
Payload = tuple[Any, Any]
Apply = Callable[[Any, Any], Any]

_DOT = {"type": "text", "text": "."}


class Size(NamedTuple):
    num_tokens: int
    """Beyond those that the chat template prints for the item."""
    num_bytes: int
    """Of its tensors."""
    is_reusable: bool
    """Otherwise its tensors depend on the rest of the prompt, and vLLM needs its data on every turn."""


class NotCached(Exception):
    """The processor cache has lost an item since it was asked."""


class Supplier(Protocol):
    payloads: dict[str, Payload]


class _Overlay:
    """One request's payloads, in front of vLLM's processor cache."""

    def __init__(self, payloads: dict[str, Payload], cache: Any) -> None:
        self._payloads, self._cache = payloads, cache

    def is_cached(self, keys: list[str]) -> list[bool]:
        return [
            key in self._payloads or bool(self._cache and self._cache.is_cached_item(key)) for key in keys
        ]

    def get_cached_item(self, key: str) -> Payload | None:
        return self._payloads.get(key) or (self._cache and self._cache.get_cached_item(key))

    def get_and_update_item(self, payload: Payload, key: str) -> Payload:
        if self._cache:
            return self._cache.get_and_update_item(payload, key)
        return self._payloads.setdefault(key, payload)

    def touch_sender_cache_item(self, key: str) -> None:
        if self._cache:
            self._cache.touch_sender_cache_item(key)

    def release_sender_touches(self) -> None:
        if self._cache:
            self._cache.release_sender_touches()


# While it is set, it takes the place of the processor's `apply`.
_apply: ContextVar[Apply | None] = ContextVar("apply", default=None)


class MediaRenderer(LimitedRenderer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.suppliers: WeakValueDictionary[str, Supplier] = WeakValueDictionary()
        """By a secret name. An item whose uuid is `name/key` comes from there."""

    def process_alone(
        self, part: Part, params: ChatParams, extras: Mapping[str, Any] | None
    ) -> tuple[Size, Payload | None]:
        """Between two dots, no token of the item merges with the template's."""
        payloads: dict[str, Payload] = {}
        processor, unexpanded = super().get_mm_processor(), []

        def record(inputs: Any, timing: Any) -> Any:
            unexpanded.extend(inputs.prompt)
            return processor.apply(replace(inputs, cache=_Overlay(payloads, None)), timing)

        context = copy_context()
        context.run(_apply.set, record)
        chat = [{"role": "user", "content": [_DOT, part, _DOT]}]
        arguments = [chat], params, TokenizeParams(max_total_tokens=None, add_special_tokens=False)
        _, (prompt,) = context.run(super().render_chat, *arguments, prompt_extras=extras, skip_mm_cache=True)
        num_tokens = len(prompt["prompt_token_ids"]) - len(unexpanded)
        if self.is_mistral_tokenizer:
            # Its template makes the item's tokens, and is measured without the item.
            num_tokens = sum(
                place.length for places in prompt["mm_placeholders"].values() for place in places
            )
        is_reusable = len(payloads) == 1 and self._processes_items_apart
        size = Size(num_tokens, MultiModalCache.get_item_size(dict(prompt["mm_kwargs"])), is_reusable)
        return size, payloads.popitem()[1] if is_reusable else None

    def media_cache(self, is_only_rendering: bool) -> Any:
        return self._mm_processor_only_cache if is_only_rendering else self._mm_processor_cache

    def get_mm_processor(self) -> Any:
        processor = super().get_mm_processor()
        return SimpleNamespace(info=processor.info, apply=apply) if (apply := _apply.get()) else processor

    @property
    def _processes_items_apart(self) -> bool:
        """Some models give an image fewer tiles where a prompt has several. Transformers' classes do not."""
        method = type(self.mm_processor)._cached_apply_hf_processor
        return (
            (
                method is BaseMultiModalProcessor._cached_apply_hf_processor
                or ".transformers." in method.__module__
            )
            and not self.is_mistral_tokenizer
            and not getattr(self.model_config.hf_config, "use_unified_vision_chunk", False)
        )

    def _process_multimodal(self, prompt: Any, mm_data: Any, mm_uuids: Any, *args: Any, **kwargs: Any) -> Any:
        process = partial(super()._process_multimodal, prompt, mm_data, mm_uuids, *args, **kwargs)
        context = copy_context()
        if _apply.get():
            # vLLM's processors and their caches allow only this one thread.
            return self._mm_executor.submit(context.run, process).result()
        first = next((uuid for uuids in (mm_uuids or {}).values() for uuid in uuids or ()), None)
        if isinstance(first, str) and (supplier := self.suppliers.get(first.partition("/")[0])):
            context.run(_apply.set, partial(self._supply, supplier.payloads))
        return context.run(process)

    def _supply(self, payloads: dict[str, Payload], inputs: Any, timing: Any) -> Any:
        cache = _Overlay(payloads, inputs.cache)
        keys = {
            modality: [uuid.partition("/")[2] for uuid in uuids]
            for modality, uuids in inputs.mm_uuid_items.items()
        }
        if not all(all(cache.is_cached(of_modality)) for of_modality in keys.values()):
            raise NotCached
        return self.mm_processor.apply(replace(inputs, cache=cache, mm_hashes_override=keys), timing)


_PROCESSOR = "vllm.multimodal.processing.processor:BaseMultiModalProcessor"
# They call the methods of `_Overlay`, and `apply`.
RELIES_ON = (
    f"{_PROCESSOR}._cached_apply_hf_processor",
    f"{_PROCESSOR}._get_cache_missing_items",
    f"{_PROCESSOR}._merge_mm_kwargs",
)
