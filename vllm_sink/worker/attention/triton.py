"""vLLM's Triton attention, which serves the GPUs and data types that FlashAttention does not.

Its kernel returns no log-sum-exp. But when it splits a sequence, it leaves each segment's unfinished softmax
for a second kernel. So every launch is made to do that, and the sink kernels take the second kernel's place.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import max_decode_query_len
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.triton_attn_diffkv import (
    TritonAttentionDiffKVBackend,
    TritonAttentionDiffKVImpl,
    TritonAttentionDiffKVMetadataBuilder,
)
from vllm.v1.attention.ops import triton_unified_attention, triton_unified_attention_diffkv

from vllm_sink.compat.patch import Patch
from vllm_sink.kernels.sink_layer import Parts, Scratch, Sinks, Step
from vllm_sink.worker.attention.narrowing import NarrowingBuilder, stock_window
from vllm_sink.worker.attention.pinning import PinningImpl, Workspace
from vllm_sink.worker.overriding import overriding


class _UnfinishedAttention:
    """Stands in for the stock kernel, so that vLLM still picks its grid, tiles and warps for the GPU."""

    parts: Parts

    def __init__(self, kernel: Any, scratch: Scratch) -> None:
        self._kernel, self._scratch = kernel, scratch

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda **arguments: self._launch(grid, arguments)

    def _launch(self, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        buffers = ("segm_output_ptr", "segm_max_ptr", "segm_expsum_ptr")
        if not arguments["IS_3D"]:
            scratch = self._scratch
            arguments.update(
                zip(buffers, (scratch.values, scratch.tops, scratch.sums), strict=True), IS_3D=True
            )
        self._kernel[grid](**arguments)
        values, tops, sums = (arguments[name] for name in buffers)
        self.parts = Parts(values, tops, sums, arguments["NUM_SEGMENTS_PER_SEQ"])


class _NoKernel:
    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda **arguments: None


class SinkTritonImpl(PinningImpl, TritonAttentionImpl):
    _operators = triton_unified_attention
    _first_kernel, _second_kernel = "kernel_unified_attention", "reduce_segments"

    def pin(self, layer: Attention, sinks: Sinks, workspace: Workspace, config: VllmConfig) -> None:
        super().pin(layer, sinks, workspace, config)
        scheduler = config.scheduler_config
        # A draft model's batch has a few more tokens for each request.
        max_tokens = scheduler.max_num_batched_tokens + scheduler.max_num_seqs * (
            max_decode_query_len(config) - 1
        )
        workspace.stock_parts.reserve(max_tokens * self.num_heads, layer.head_size_v)
        self._attention = _UnfinishedAttention(
            getattr(self._operators, self._first_kernel), workspace.stock_parts
        )

    def attend_to_window(
        self,
        layer: Attention,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: TritonAttentionMetadata,
        output: torch.Tensor,
    ) -> Parts:
        with (
            overriding(self, "sliding_window", stock_window(metadata.sink_step, self.pinned.window)),
            overriding(self._operators, self._first_kernel, self._attention),
            overriding(self._operators, self._second_kernel, _NoKernel()),
        ):
            super(PinningImpl, self).forward(layer, query, None, None, kv_cache, metadata, output)
        return self._attention.parts


class SinkTritonBuilder(NarrowingBuilder, TritonAttentionMetadataBuilder):
    def _narrow(self, step: Step) -> None:
        super()._narrow(step)
        # A short sequence leaves its last segments unwritten: the same ones in every layer.
        self.softmax_segm_max.fill_(-torch.inf)


class SinkTritonBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[SinkTritonImpl]:
        return SinkTritonImpl

    @staticmethod
    def get_builder_cls() -> type[SinkTritonBuilder]:
        return SinkTritonBuilder


class SinkTritonDiffKVImpl(SinkTritonImpl, TritonAttentionDiffKVImpl):
    """For values that are narrower than keys."""

    _operators = triton_unified_attention_diffkv
    _first_kernel, _second_kernel = "kernel_unified_attention_diffkv", "kernel_reduce_segments_diffkv"


class SinkTritonDiffKVBuilder(SinkTritonBuilder, TritonAttentionDiffKVMetadataBuilder):
    pass


class SinkTritonDiffKVBackend(TritonAttentionDiffKVBackend):
    @staticmethod
    def get_impl_cls() -> type[SinkTritonDiffKVImpl]:
        return SinkTritonDiffKVImpl

    @staticmethod
    def get_builder_cls() -> type[SinkTritonDiffKVBuilder]:
        return SinkTritonDiffKVBuilder


_OPERATORS = "vllm.v1.attention.ops.triton_unified_attention"
RELIES_ON = (
    # These launch the two kernels, by the argument names used above.
    f"{_OPERATORS}:unified_attention",
    f"{_OPERATORS}_diffkv:unified_attention_diffkv",
    # The sink kernel counts ALiBi as this does.
    "vllm.v1.attention.ops.triton_attention_helpers:apply_alibi_to_score",
)
PATCH = Patch(
    reason="vLLM's Triton attention returns no log-sum-exp.",
    retire_when="It can return one.",
    is_required=True,
    changes=(
        f"{_OPERATORS}:kernel_unified_attention",
        f"{_OPERATORS}:reduce_segments",
        f"{_OPERATORS}_diffkv:kernel_unified_attention_diffkv",
        f"{_OPERATORS}_diffkv:kernel_reduce_segments_diffkv",
    ),
)
