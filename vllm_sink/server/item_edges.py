"""Where a rendered prompt's items lie, so that no pin or cut parts one."""

from dataclasses import replace
from typing import Any

_BY_ITEM = ("mm_placeholders", "mm_hashes", "mm_kwargs")


def item_ranges(prompt: dict[str, Any]) -> list[range]:
    by_modality = prompt.get("mm_placeholders", {}).values()
    return [range(place.offset, place.offset + place.length) for places in by_modality for place in places]


def item_across(prompt: dict[str, Any], edge: int) -> range:
    """The item with tokens on both sides of this edge, or else an empty range there."""
    return next((item for item in item_ranges(prompt) if item.start < edge < item.stop), range(edge, edge))


def unsent_hashes(prompt: dict[str, Any], within: range | None = None) -> list[str]:
    """Of the items whose tensors travel with this prompt. Rendering noted them as known to the engine."""
    return [
        key
        for modality in prompt.get("mm_placeholders", ())
        for place, key, tensors in zip(*(prompt[name][modality] for name in _BY_ITEM), strict=True)
        if tensors is not None and (within is None or place.offset in within)
    ]


def drop_items(prompt: dict[str, Any], dropped: range) -> None:
    """Follow a cut of these tokens, which starts and ends on the edges of items."""
    for modality in prompt.get("mm_placeholders", ()):
        places, keys, tensors = (prompt[name][modality] for name in _BY_ITEM)
        # Of equal items only the first has tensors, and it may be among the dropped.
        by_key = {key: each for key, each in zip(keys, tensors, strict=True) if each is not None}
        kept = [(place, key) for place, key in zip(places, keys, strict=True) if place.offset not in dropped]
        places[:] = [
            replace(place, offset=place.offset - len(dropped)) if place.offset >= dropped.stop else place
            for place, _ in kept
        ]
        keys[:] = [key for _, key in kept]
        tensors[:] = map(by_key.get, keys)
