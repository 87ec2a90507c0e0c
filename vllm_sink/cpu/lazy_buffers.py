"""Host buffers that take memory only where they are written."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
from vllm.v1.worker.gpu import buffer_utils

from vllm_sink.compat.patch import Original, Patch

CACHE_LINE = 64


class LazyBuffer(UvaBuffer):
    def __init__(self, size: int | Sequence[int], dtype: torch.dtype) -> None:
        self.np = np.zeros(size, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)
        self.cpu = torch.from_numpy(self.np)


def _lazy_kv_cache(original: Original, num_bytes: int, device: torch.device) -> torch.Tensor:
    padded: np.ndarray = np.zeros(num_bytes + CACHE_LINE, np.int8)
    return torch.from_numpy(padded[-padded.ctypes.data % CACHE_LINE :][:num_bytes])


def _set_up() -> None:
    buffer_utils.UvaBuffer = LazyBuffer


PATCH = Patch(
    reason="The table of token ids is as wide as the stream limit, and mostly stays empty. Only a GPU needs "
    "it pinned. Zeroing the KV cache takes seconds.",
    retire_when="vLLM's CPU buffers are lazy.",
    is_required=False,
    wraps={"vllm.v1.worker.utils:_allocate_kv_cache_buffer": _lazy_kv_cache},
    changes=("vllm.v1.worker.gpu.buffer_utils:UvaBuffer",),
    set_up=_set_up,
)
