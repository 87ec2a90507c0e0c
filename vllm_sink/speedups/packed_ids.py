"""Check and send a long prompt's token ids as an array."""

import struct
from typing import Any

import msgspec
import numpy as np
from vllm.renderers.base import BaseRenderer

from vllm_sink.compat.patch import Original, Patch

# Bounds the copies that each call of `struct` makes.
CHUNK = 2**15


def pack_long_list(token_ids: object) -> np.ndarray | None:
    """In half the time that `array` or NumPy take. None for anything but a long list of 32-bit integers."""
    if not isinstance(token_ids, list) or len(token_ids) < CHUNK:
        return None
    packed: np.ndarray = np.empty(len(token_ids), dtype=np.int32)
    try:
        for start in range(0, len(token_ids), CHUNK):
            chunk = token_ids[start : start + CHUNK]
            packed[start : start + CHUNK] = np.frombuffer(
                struct.Struct(f"{len(chunk)}i").pack(*chunk), np.int32
            )
    except struct.error:
        return None
    return packed


class PackingRenderer(BaseRenderer):
    def validate_token_ids(self, token_ids: Any, **kwargs: Any) -> None:
        packed = pack_long_list(token_ids)
        extremes = token_ids if packed is None else [int(packed.min()), int(packed.max())]
        super().validate_token_ids(extremes, **kwargs)


def _pack(original: Original, request: Any) -> Any:
    packed = pack_long_list(request.prompt_token_ids)
    return original(request) if packed is None else msgspec.structs.replace(request, prompt_token_ids=packed)


PATCH = Patch(
    reason="vLLM passes over a long prompt's Python ints three times on each turn, and stops every other "
    "stream meanwhile.",
    retire_when="The API server keeps prompts in arrays, as the engine does.",
    is_required=False,
    wraps={"vllm.v1.engine.core_client:_with_packed_prompt": _pack},
    renderer=PackingRenderer,
)
