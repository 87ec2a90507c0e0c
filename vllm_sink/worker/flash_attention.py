"""Stock FlashAttention for the window, then one kernel for the pinned tokens."""

from typing import ClassVar

import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import canonicalize_singleton_dim_strides
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadata

from vllm_sink.kernels.sink_attention import Sinks, compile_merge_sinks, merge_sinks


class SinkFlashAttentionImpl(FlashAttentionImpl):
    """A subclass, not a proxy: the metadata builder finds each layer's window by this type."""

    stock_impl_cls: ClassVar[type] = FlashAttentionImpl
    # With an fp8 cache FlashAttention gets an fp8 query, which is too coarse to rotate.
    requires_unquantized_query = True
    pinned: Sinks
    _is_compiled = False

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: FlashAttentionMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
        unquantized_query: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None or output_scale is not None or output_block_scale is not None:
            # A profiling run, or a fusion that FlashAttention refuses.
            return super().forward(
                layer, query, key, value, kv_cache, attn_metadata, output, output_scale, output_block_scale
            )
        is_fp8 = kv_cache.element_size() == 1
        if is_fp8:
            kv_cache = kv_cache.view(current_platform.fp8_dtype())
        num_tokens = attn_metadata.num_actual_tokens
        live_query, live_output = query[:num_tokens], output[:num_tokens]
        lse = self._attend_to_window(layer, live_query, kv_cache, attn_metadata, live_output)
        # A graph is replayed for longer sequences than it was captured with.
        has_sinks = attn_metadata.max_seq_len > self.pinned.window or _is_capturing(query)
        if self._is_compiled and not has_sinks:
            return output
        arguments = {
            "output": live_output,
            "lse": lse,
            "query": live_query if unquantized_query is None else unquantized_query[:num_tokens],
            "kv_cache": kv_cache,
            "block_table": attn_metadata.block_table,
            "query_starts": attn_metadata.query_start_loc,
            "seq_lens": attn_metadata.seq_lens,
            "sinks": self.pinned,
            "scale": self.scale,
            "soft_cap": self.logits_soft_cap,
            "key_scale": layer._k_scale if is_fp8 else None,
            "value_scale": layer._v_scale if is_fp8 else None,
        }
        if not self._is_compiled:
            # The first call is part of vLLM's warm-up, and the first to show the tensors' strides.
            compile_merge_sinks(**arguments)
            self._is_compiled = True
        merge_sinks(**arguments)
        return output

    def _attend_to_window(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: FlashAttentionMetadata,
        output: torch.Tensor,
    ) -> torch.Tensor:
        """The stock causal call, but for the log-sum-exp, which includes a model's learned sink logits."""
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
            causal=True,
            window_size=list(self.sliding_window),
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
        return lse


def _is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
