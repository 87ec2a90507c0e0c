"""Host buffers that take memory only where they are written."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
from vllm.v1.worker.gpu import buffer_utils

from vllm_sink.compat.patch import Patch


class LazyBuffer(UvaBuffer):
    def __init__(self, size: int | Sequence[int], dtype: torch.dtype) -> None:
        self.np = np.zeros(size, torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)
        self.cpu = torch.from_numpy(self.np)


def _set_up() -> None:
    buffer_utils.UvaBuffer = LazyBuffer


PATCH = Patch(
    reason="The table of token ids is as wide as the stream limit, and mostly stays empty. Only a GPU needs "
    "it pinned.",
    retire_when="vLLM's CPU buffers are lazy.",
    is_required=False,
    changes=("vllm.v1.worker.gpu.buffer_utils:UvaBuffer",),
    set_up=_set_up,
)
