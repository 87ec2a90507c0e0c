"""Multi-head latent attention (MLA), whose cache holds one latent a token for all heads.

vLLM sorts a batch by query length. It *absorbs* the short queries: it projects them onto the latents, which
then serve as keys and values. Their stock kernels have no window, and need none where the sink kernel scores
the edge. For the long queries, see `expanding.py`.
"""

import functools
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl, MLACommonMetadataBuilder
from vllm.v1.attention.backend import AttentionBackend, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

from vllm_sink.compat.patch import Patch
from vllm_sink.kernels.sink_layer import Parts, Query, SinkLayer, Sinks
from vllm_sink.kernels.tiling import MAX_LATENT_GROUP, parts_to_reserve
from vllm_sink.policy import PolicyError
from vllm_sink.worker.attention.expanding import ExpandedPrefill, largest_divisor
from vllm_sink.worker.attention.narrowing import NarrowingBuilder
from vllm_sink.worker.attention.pinning import Workspace
from vllm_sink.worker.overriding import overriding

# At about this length, expanding the window takes as many operations as absorbing the queries adds.
MAX_ABSORBED_QUERY_LEN = 128
# Tokens times heads in one step, unless its decodes have more. Their scratch memory is about 256 MiB.
MAX_ABSORBED_ROWS = 2**16


class LatentPinningImpl(MLACommonImpl):
    """Goes before a stock implementation."""

    def pin(self, layer: MLAAttention, sinks: Sinks, workspace: Workspace, config: VllmConfig) -> None:
        """Takes the place of `__init__`, since the model has built its layers already."""
        self.pinned, self.host_pins = sinks, workspace.host_pins
        self.need_to_return_lse_for_decode = True
        scheduler = config.scheduler_config
        self.max_absorbed_tokens = scheduler.max_num_seqs
        if layer.attn_backend.get_builder_cls().reorder_batch_threshold > 1:
            of_prompts = min(MAX_ABSORBED_ROWS // self.num_heads, scheduler.max_num_batched_tokens)
            self.max_absorbed_tokens = max(self.max_absorbed_tokens, of_prompts)
        num_parts = parts_to_reserve(self.num_heads, self.max_absorbed_tokens)
        workspace.sink_parts.reserve(num_parts, self.kv_lora_rank)
        self._sink_layer = SinkLayer(sinks, workspace.sink_parts, self.scale)
        self._num_head_groups = self.num_heads // largest_divisor(self.num_heads, MAX_LATENT_GROUP)
        self.prefill = ExpandedPrefill(layer, sinks, workspace.sink_parts, config)
        if self.prefill.flash_version is None:
            raise PolicyError(
                "The sink policy needs FlashAttention to prefill latent attention (MLA), and this device has "
                "none. Use an NVIDIA A100 or later, or serve this model without --kv-policy sink."
            )

    def reserve_workspace(self) -> None:
        # Triton's kernel needs room to split a window, not the longest stream.
        with overriding(self, "decode_sliding_window", self.pinned.window):
            super().reserve_workspace()
        self.prefill.claim_memory()

    def forward_mqa(
        self, q: tuple[torch.Tensor, torch.Tensor], kv_cache: torch.Tensor, metadata: Any, layer: MLAAttention
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        forward = super().forward_mqa
        if metadata.sink_step is None:
            return forward(q, kv_cache, metadata, layer)

        def attend_to_window() -> Parts:
            values, lse = forward(q, kv_cache, metadata, layer)
            assert values.stride() == output.stride(), "the sink kernel reads both by the same strides"
            return Parts(values, lse.T)

        shape = len(q[0]), self.q_pad_num_heads or self.num_heads, self.kv_lora_rank
        output = q[0].new_empty(shape)[:, : self.num_heads]
        # All heads together would not fit one program, so each group of them poses as having its own keys.
        by_group = kv_cache[:, None].expand(-1, self._num_head_groups, -1, -1)
        self._sink_layer.attend(Query(*q), by_group, metadata.sink_step, output, attend_to_window)
        return output, None

    def forward_mha(
        self,
        q: torch.Tensor,
        latents: torch.Tensor,
        rotary_keys: torch.Tensor,
        kv_cache: torch.Tensor,
        metadata: Any,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        assert output_scale is None, "start-up refuses fused quantisation"
        if not metadata.sink_expansions:
            super().forward_mha(q, latents, rotary_keys, kv_cache, metadata, k_scale, output)
        for expansion in metadata.sink_expansions:
            self.prefill.attend(q, kv_cache, expansion, output.view(len(q), self.num_heads, -1))


class LatentBuilder(NarrowingBuilder, MLACommonMetadataBuilder):
    """Once a token has left a window, the stock builder sees only the absorbed rows.

    The metadata gains `sink_expansions`, for the other rows.
    """

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._impl = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl
        limits = self.reorder_batch_threshold, MAX_ABSORBED_QUERY_LEN, self.window - self._block_size
        self.max_absorbed_query_len = min(limits)
        if self.max_absorbed_query_len < 1:
            raise PolicyError(
                f"With latent attention (MLA), the window must hold a whole block of {self._block_size} "
                f"tokens and one more. Raise --kv-window to at least {self._block_size + 1}."
            )

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        batch = common_attn_metadata
        num_rows, num_tokens = self._count_absorbed(batch)
        if batch.max_seq_len <= self.window or num_rows == batch.num_reqs:
            metadata = super().build(common_prefix_len, batch, fast_build)
            metadata.sink_expansions = ()
            return metadata
        if num_rows:
            absorbed = batch.unpadded(num_tokens, num_rows)
            absorbed.max_query_len = int(absorbed.query_start_loc_cpu.diff().max())
            metadata = super().build(common_prefix_len, absorbed, fast_build)
        else:
            metadata = self.metadata_cls(0, 0, 0, 0, batch.query_start_loc, batch.slot_mapping, 0, 0, 0)
        metadata.num_actual_tokens, metadata.num_prefills = batch.num_actual_tokens, batch.num_reqs - num_rows
        expansions = self._impl.prefill.plan(batch, num_rows, self._impl.host_pins, self._block_size)
        metadata.sink_expansions = tuple(expansions)
        return metadata

    def _count_absorbed(self, batch: CommonAttentionMetadata) -> tuple[int, int]:
        """How many of the first rows, and their tokens."""
        num_rows, _, num_tokens, _ = split_decodes_and_prefills(batch, self.max_absorbed_query_len)
        if num_tokens > self._impl.max_absorbed_tokens:
            starts = batch.query_start_loc_cpu
            num_rows = int((starts <= self._impl.max_absorbed_tokens).sum()) - 1
            num_tokens = int(starts[num_rows])
        return num_rows, num_tokens

    def _leaves_edge(self, common: CommonAttentionMetadata) -> bool:
        return True


@functools.cache
def latent_backend(stock: type[AttentionBackend]) -> type[AttentionBackend]:
    """Made when it is needed, because importing some stock backends takes GPU memory."""
    impl, builder = (
        type(f"Sink{base.__name__}", (mixin, base), {})
        for mixin, base in (
            (LatentPinningImpl, stock.get_impl_cls()),
            (LatentBuilder, stock.get_builder_cls()),
        )
    )
    members = {"get_impl_cls": staticmethod(lambda: impl), "get_builder_cls": staticmethod(lambda: builder)}
    return type(f"Sink{stock.__name__}", (stock,), members)


_BACKENDS = "vllm.v1.attention.backends.mla"
RELIES_ON = (
    # It divides a step between the two methods above, and the next puts the short queries first.
    "vllm.model_executor.layers.attention.mla_attention:MLAAttention.forward_impl",
    "vllm.v1.worker.gpu.model_runner:sort_batch_req_ids",
    # Each returns a natural log-sum-exp, as `[tokens, heads]`.
    f"{_BACKENDS}.cutlass_mla:CutlassMLAImpl",
    f"{_BACKENDS}.flashattn_mla:FlashAttnMLAImpl",
    f"{_BACKENDS}.triton_mla:TritonMLAImpl",
)
PATCH = Patch(
    reason="Triton's backend reserves memory by the longest stream, unless its kernel masks a window.",
    retire_when="It reserves by the layer's window.",
    is_required=True,
    changes=(f"{_BACKENDS}.triton_mla:TritonMLAImpl.reserve_workspace",),
)
