"""Copies a request's token ids and block ids into the worker's tables with `memmove`."""

import ctypes
from typing import Any

import torch
from vllm.triton_utils.dispatcher import register_kernels

from vllm_sink.compat.patch import Patch


def apply_writes(
    output: torch.Tensor,
    stride: Any,
    rows: torch.Tensor,
    starts: torch.Tensor,
    contents: torch.Tensor,
    ends: torch.Tensor,
    groups: torch.Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """With `groups`, `output` and `stride` hold an address and a row stride for each KV cache group."""
    if groups is None:
        tables = [(output.data_ptr(), stride)] * len(rows)
    else:
        addresses, strides = output.tolist(), stride.tolist()
        tables = [(addresses[group], strides[group]) for group in groups.tolist()]
    size, begin = contents.element_size(), 0
    for (address, row_stride), row, start, end in zip(
        tables, rows.tolist(), starts.tolist(), ends.tolist(), strict=True
    ):
        target = address + (row * row_stride + start) * size
        ctypes.memmove(target, contents.data_ptr() + begin * size, (end - begin) * size)
        begin = end


def _set_up() -> None:
    register_kernels({"vllm.v1.worker.gpu.buffer_utils._apply_write_kernel": apply_writes})


PATCH = Patch(
    reason="Interpreted, vLLM's kernel takes 0.6 s for a prompt of a million tokens, on every turn.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=False,
    changes=("vllm.v1.worker.gpu.buffer_utils:_apply_write_kernel",),
    set_up=_set_up,
)
