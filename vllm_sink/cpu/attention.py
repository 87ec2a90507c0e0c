"""Paged attention in plain PyTorch, over a cache shaped `[blocks, kv_heads, block_size, key | value]`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

from vllm_sink.kernels.sink_layer import Sinks

# Short tiles keep a long prefill from scoring keys that are outside most of its windows.
QUERY_TILE = 128
FP8 = torch.float8_e4m3fn


@dataclass
class TorchPagedMetadata:
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor


class TorchPagedMetadataBuilder(AttentionMetadataBuilder[TorchPagedMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Abstract in the base class."""
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> TorchPagedMetadata:
        common = common_attn_metadata
        return TorchPagedMetadata(common.query_start_loc, common.seq_lens, common.block_table_tensor)


@dataclass
class _Sequence:
    """One row of a batch, as one layer's cache holds it."""

    row: int
    layer: torch.nn.Module
    kv_cache: torch.Tensor
    block_ids: torch.Tensor

    def read(self, start: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values of tokens `start .. end - 1`, each `[kv_heads, tokens, head_size]` in float32."""
        block_size = self.kv_cache.shape[2]
        blocks = self.kv_cache[self.block_ids[start // block_size : -(-end // block_size)]]
        tokens = blocks.transpose(0, 1).flatten(1, 2).narrow(1, start % block_size, end - start)
        if tokens.element_size() > 1:
            keys, values = tokens.float().chunk(2, dim=-1)
            return keys, values
        keys, values = tokens.view(FP8).float().chunk(2, dim=-1)
        return keys * self.layer._k_scale.view(-1, 1, 1), values * self.layer._v_scale.view(-1, 1, 1)


class TorchPagedImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or attn_type != AttentionType.DECODER:
            raise NotImplementedError("CPU mode serves causal decoders without ALiBi. Use a GPU.")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        # As FlashAttention counts it: how far a query sees to the left and to the right.
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap
        self.learned_sink_logits = sinks

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if kv_cache.element_size() == 1:
            key, value = _to_fp8_bytes(key, layer._k_scale), _to_fp8_bytes(value, layer._v_scale)
            kv_cache = kv_cache.view(torch.uint8)
        (rows,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        slots, block_size = slot_mapping[rows], kv_cache.shape[2]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat((key, value), dim=-1)[rows]

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TorchPagedMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output.zero_()
        if attn_metadata is None:
            return output
        starts, seq_lens = attn_metadata.query_start_loc.tolist(), attn_metadata.seq_lens.tolist()
        for row, (start, end, seq_len) in enumerate(zip(starts, starts[1:], seq_lens, strict=False)):
            sequence = _Sequence(row, layer, kv_cache, attn_metadata.block_table[row])
            for first in range(start, end, QUERY_TILE):
                tile = slice(first, min(first + QUERY_TILE, end))
                output[tile] = self._attend(sequence, query[tile].float(), seq_len - (end - first))
        return output

    def _attend(self, sequence: _Sequence, query: torch.Tensor, first_position: int) -> torch.Tensor:
        scores, values = self._score_visible(sequence, query, first_position)
        if self.learned_sink_logits is not None:
            logits = self.learned_sink_logits.float().view(self.num_kv_heads, -1, 1, 1)
            scores = torch.cat((scores, logits.expand(-1, -1, len(query), 1)), dim=-1)
        weights = scores.softmax(dim=-1)[..., : values.shape[1]]
        return torch.bmm(weights.flatten(1, 2), values).view(self.num_heads, len(query), -1).transpose(0, 1)

    def _score_visible(
        self, sequence: _Sequence, query: torch.Tensor, first_position: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Masked scores `[kv_heads, group, queries, keys]` and the values they weigh."""
        end = first_position + len(query)
        reach = end if self.sliding_window[0] < 0 else self.sliding_window[0]
        start = max(0, first_position - reach)
        keys, values = sequence.read(start, end)
        scores = self._score(query, keys)
        if len(query) > 1:
            distances = torch.arange(first_position, end)[:, None] - torch.arange(start, end)
            scores.masked_fill_((distances < 0) | (distances > reach), -torch.inf)
        return scores, values

    def _score(self, query: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        grouped = (query * self.scale).transpose(0, 1).reshape(self.num_kv_heads, -1, self.head_size)
        scores = torch.bmm(grouped, keys.mT).unflatten(1, (-1, len(query)))
        cap = self.logits_soft_cap
        return (scores / cap).tanh() * cap if cap else scores


class SinkTorchPagedImpl(TorchPagedImpl):
    """Adds the pinned tokens that have left the window, as `kernels.sink_attention` does on a GPU."""

    def pin(self, layer: torch.nn.Module, sinks: Sinks, *gpu_resources: Any) -> None:
        self.pinned, self.sliding_window = sinks, (sinks.window - 1, 0)

    def _score_visible(
        self, sequence: _Sequence, query: torch.Tensor, first_position: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scores, values = super()._score_visible(sequence, query, first_position)
        sinks, end = self.pinned, first_position + len(query)
        pin = int(sinks.pins[sequence.row])
        num_sinks = min(pin, end - sinks.window)
        if num_sinks <= 0:
            return scores, values
        positions = torch.arange(first_position, end)
        cache_positions = positions.clamp(max=min(pin + sinks.window, sinks.trained_length) - 1)
        sink_keys, sink_values = sequence.read(0, num_sinks)
        sink_scores = self._score(sinks.rotation.apply(query, cache_positions - positions), sink_keys)
        sink_scores.masked_fill_(torch.arange(num_sinks) > positions[:, None] - sinks.window, -torch.inf)
        return torch.cat((sink_scores, scores), dim=-1), torch.cat((sink_values, values), dim=1)


def _to_fp8_bytes(heads: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    largest = torch.finfo(FP8).max
    return (heads.float() / scale.view(-1, 1)).clamp(-largest, largest).to(FP8).view(torch.uint8)


class TorchPagedBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[TorchPagedImpl]:
        return TorchPagedImpl

    @staticmethod
    def get_builder_cls() -> type[TorchPagedMetadataBuilder]:
        return TorchPagedMetadataBuilder


class SinkTorchPagedBackend(TorchPagedBackend):
    @staticmethod
    def get_impl_cls() -> type[SinkTorchPagedImpl]:
        return SinkTorchPagedImpl
