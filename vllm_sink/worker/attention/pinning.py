"""What a global layer does on every GPU backend: the stock kernel, then the pinned tokens."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl, max_decode_query_len

from vllm_sink.kernels.sink_layer import Parts, Scratch, SinkLayer, Sinks
from vllm_sink.kernels.tiling import parts_to_reserve


@dataclass(frozen=True)
class Workspace:
    """Memory that all of a worker's layers share."""

    sink_parts: Scratch
    stock_parts: Scratch
    host_pins: np.ndarray
    """`Sinks.pins`, for the host to plan by."""


class PinningImpl(AttentionImpl):
    """Goes before a stock implementation, whose own window stays as the model set it."""

    def pin(self, layer: Attention, sinks: Sinks, workspace: Workspace, config: VllmConfig) -> None:
        """Takes the place of `__init__`, since the model has built its layers already."""
        scheduler = config.scheduler_config
        max_decode_tokens = scheduler.max_num_seqs * max_decode_query_len(config)
        workspace.sink_parts.reserve(parts_to_reserve(self.num_heads, max_decode_tokens), layer.head_size_v)
        is_fp8 = layer.kv_cache_torch_dtype.itemsize == 1
        scales = tuple(
            scale if is_fp8 else None for scale in (layer._q_scale, layer._k_scale, layer._v_scale)
        )
        self.pinned = sinks
        self._sink_layer = SinkLayer(
            sinks, workspace.sink_parts, self.scale, self.logits_soft_cap, scales, self.alibi_slopes
        )

    def forward(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        assert output_scale is None and output_block_scale is None, "start-up refuses fused quantisation"
        if attn_metadata is None or attn_metadata.sink_step is None:
            return super().forward(layer, query, key, value, kv_cache, attn_metadata, output)
        if kv_cache.element_size() == 1:
            kv_cache = kv_cache.view(current_platform.fp8_dtype())
        num_tokens = attn_metadata.num_actual_tokens
        live_query, live_output = query[:num_tokens], output[:num_tokens]
        self._sink_layer.attend(
            live_query,
            kv_cache,
            attn_metadata.sink_step,
            live_output,
            functools.partial(self.attend_to_window, layer, live_query, kv_cache, attn_metadata, live_output),
        )
        return output

    def attend_to_window(
        self,
        layer: Attention,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: Any,
        output: torch.Tensor,
    ) -> Parts:
        """Launch the stock kernel. Its part includes a model's learned sink logits."""
        raise NotImplementedError
