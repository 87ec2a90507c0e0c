"""FlashAttention, which returns the log-sum-exp that the sink kernel needs."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)
from vllm.v1.attention.backends.flash_attn_diffkv import FlashAttentionDiffKVBackend, FlashAttentionDiffKVImpl

from vllm_sink.compat.patch import Patch
from vllm_sink.kernels.sink_layer import Parts
from vllm_sink.worker.attention.narrowing import NarrowingBuilder, stock_window
from vllm_sink.worker.attention.pinning import PinningImpl
from vllm_sink.worker.overriding import overriding

# On a B200, FlashAttention 4 has a kernel for decoding, but only for blocks that are a multiple of this.
BLACKWELL_PAGE_TOKENS = 128


class SinkFlashAttentionImpl(PinningImpl, FlashAttentionImpl):
    def attend_to_window(
        self,
        layer: Attention,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: FlashAttentionMetadata,
        output: torch.Tensor,
    ) -> Parts:
        """The stock causal call, but for the window and the log-sum-exp."""
        assert self.alibi_slopes is None, "start-up refuses ALiBi on this backend"
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        descale_shape = (metadata.query_start_loc.shape[0] - 1, self.num_kv_heads)
        query_descale = None
        if self.supports_quant_query_input:
            query_descale = self._descale(layer._q_scale, layer._q_scale_float, descale_shape)
        _, lse = flash_attn.flash_attn_varlen_func(
            q=query,
            k=canonicalize_singleton_dim_strides(keys),
            v=canonicalize_singleton_dim_strides(values),
            out=output,
            cu_seqlens_q=metadata.query_start_loc,
            max_seqlen_q=metadata.max_query_len,
            seqused_k=metadata.seq_lens,
            max_seqlen_k=metadata.max_seq_len,
            softmax_scale=self.scale,
            **self._mask(layer, metadata),
            block_table=metadata.block_table,
            softcap=self.logits_soft_cap,
            scheduler_metadata=metadata.scheduler_metadata,
            fa_version=self.vllm_flash_attn_version,
            q_descale=query_descale,
            k_descale=self._descale(layer._k_scale, layer._k_scale_float, descale_shape),
            v_descale=self._descale(layer._v_scale, layer._v_scale_float, descale_shape),
            num_splits=metadata.max_num_splits,
            s_aux=self.sinks,
            return_softmax_lse=True,
        )
        return Parts(output, lse)

    def _mask(self, layer: Attention, metadata: FlashAttentionMetadata) -> dict[str, Any]:
        spans, window = metadata.mm_prefix_query_range_tensor, self.pinned.window
        if spans is None or not layer.use_mm_prefix:
            return {"causal": True, "window_size": list(stock_window(metadata.sink_step, window))}
        # Only FlashAttention 4 is chosen for such a layer, and its mask function replaces the window.
        mask = flash_attn._make_mm_prefix_mask_mod(sliding_window=0, sliding_window_left=window)
        return {"causal": False, "mask_mod": mask, "aux_tensors": [spans, metadata.query_start_loc]}


class SinkFlashAttentionBuilder(NarrowingBuilder, FlashAttentionMetadataBuilder):
    def _get_scheduler_metadata(self, **arguments: Any) -> torch.Tensor | None:
        """FlashAttention 3 plans its tiles ahead, and must do so for the window that this step gives it."""
        window = self.aot_sliding_window if self.step is None else stock_window(self.step, self.window)
        with overriding(self, "aot_sliding_window", window):
            return super()._get_scheduler_metadata(**arguments)


class SinkFlashAttentionBackend(FlashAttentionBackend):
    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        preferred = super().get_preferred_block_size(default_block_size)
        if current_platform.is_device_capability_family(100):
            return round_up(preferred, BLACKWELL_PAGE_TOKENS)
        return preferred

    @staticmethod
    def get_impl_cls() -> type[SinkFlashAttentionImpl]:
        return SinkFlashAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[SinkFlashAttentionBuilder]:
        return SinkFlashAttentionBuilder


class SinkFlashDiffKVImpl(SinkFlashAttentionImpl, FlashAttentionDiffKVImpl):
    """For values that are narrower than keys."""


class SinkFlashDiffKVBackend(SinkFlashAttentionBackend, FlashAttentionDiffKVBackend):
    @staticmethod
    def get_impl_cls() -> type[SinkFlashDiffKVImpl]:
        return SinkFlashDiffKVImpl


# `attend_to_window` copies the causal call.
RELIES_ON = (
    "vllm.v1.attention.backends.flash_attn:FlashAttentionImpl.forward",
    "vllm.v1.attention.backends.flash_attn_diffkv:FlashAttentionDiffKVImpl.forward",
    "vllm.v1.attention.backends.flash_attn:_make_mm_prefix_mask_mod",
)
PATCH = Patch(
    reason="The builder plans for one fixed window, and a decode step here has none.",
    retire_when="The builder takes the window of each step.",
    is_required=True,
    changes=("vllm.v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder._get_scheduler_metadata",),
)
