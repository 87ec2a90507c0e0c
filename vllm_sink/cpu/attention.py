"""Paged attention in plain PyTorch, over a cache shaped `[blocks, kv_heads, block_size, key | value]`."""

import functools
import math
from typing import Any, ClassVar

import numpy as np
import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)

from vllm_sink.cpu.dense_attention import attend
from vllm_sink.cpu.precision import product_dtype
from vllm_sink.cpu.tiles import Batch, CacheShape, Keys, Tile
from vllm_sink.kernels.sink_layer import Sinks
from vllm_sink.worker.attention.media_spans import open_spans

FP8 = torch.float8_e4m3fn
NO_WINDOW = 2**40


class TorchPagedMetadataBuilder(AttentionMetadataBuilder[Batch]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Abstract in the base class."""
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Batch:
        common = common_attn_metadata
        return Batch(common.query_start_loc, common.seq_lens, common.block_table_tensor, open_spans(common))


class TorchPagedImpl(AttentionImpl):
    pinned: Sinks | None = None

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
        if attn_type != AttentionType.DECODER:
            raise NotImplementedError("CPU mode serves only causal decoders. Use a GPU.")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = scale
        self.num_kv_heads = num_kv_heads
        # As FlashAttention counts it: how far a query sees to the left and to the right.
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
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
        rows, shape = _token_rows(kv_cache)
        written, slots = torch.cat((key, value), dim=-1), slot_mapping.numpy()
        (tokens,) = (slots >= 0).nonzero()
        if len(tokens) < len(written):
            written, slots = written[tokens], slots[tokens]
        blocks, offsets = np.divmod(slots, shape.block_size)
        rows.index_put_(
            (torch.from_numpy(blocks * shape.rows_a_block + offsets * shape.rows_a_token),), written
        )

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        output.zero_()
        if attn_metadata is None:
            return output
        rows, shape = _token_rows(kv_cache)
        window = self.sliding_window[0] + 1 or NO_WINDOW
        for tile in attn_metadata.tiles(shape, window, self.pinned, getattr(layer, "use_mm_prefix", False)):
            result = self._attend(layer, rows, tile, query[tile.tokens])
            self._by_head(output[tile.tokens], tile).copy_(result[..., : output.shape[-1]])
        return output

    def _attend(
        self, layer: torch.nn.Module, rows: torch.Tensor, tile: Tile, query: torch.Tensor
    ) -> torch.Tensor:
        """One softmax over the window, the pinned keys and the learned logits, joined by their sums."""
        dtype = product_dtype(query.dtype)
        parts = [self._softmax(layer, rows, tile.window, self._by_head(query, tile).to(dtype))]
        if self.pinned is not None and tile.pinned is not None:
            turned = tile.turn_back(query.float(), self.pinned.rotation)
            parts.append(self._softmax(layer, rows, tile.pinned, self._by_head(turned, tile).to(dtype)))
        if self.learned_sink_logits is None and len(parts) == tile.window.num_parts == 1:
            return parts[0][0]
        outputs, log_sums = map(torch.cat, zip(*parts, strict=True))
        by_part = (-1, tile.num_sequences, *log_sums.shape[1:], 1)
        log_sums = log_sums.view(by_part)
        if self.learned_sink_logits is None:
            shares = log_sums.softmax(0)
        else:
            logits = self.learned_sink_logits.view(outputs.shape[1], -1, 1)
            shares = (log_sums - log_sums.logsumexp(0).logaddexp(logits)).exp()
        return (outputs.view(*by_part[:-1], self.head_size) * shares).sum(0)

    def _softmax(
        self, layer: torch.nn.Module, rows: torch.Tensor, keys: Keys, query: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and the log-sum-exp of the scores, laid out as the query, once for each part."""
        if keys.num_parts > 1:
            query = query.expand(keys.num_parts, -1, -1, -1)
        read = rows.index_select(0, keys.cache_rows).view(query.shape[0], -1, *rows.shape[1:]).transpose(1, 2)
        if read.element_size() > 1:
            key, value = self._split(read.to(query.dtype))
        else:
            query, (key, value) = query.float(), self._split(read.view(FP8).float())
            key, value = key * layer._k_scale.view(-1, 1, 1), value * layer._v_scale.view(-1, 1, 1)
        mask = keys.mask
        if self.alibi_slopes is not None:
            bias = self.alibi_slopes.view(query.shape[1], -1, 1) * keys.offsets
            mask = bias if mask is None else bias + mask
        return attend(query, key, value, mask, self.scale, self.logits_soft_cap)

    def _split(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys, and values as wide as they, which PyTorch's kernel needs. A latent is its own value."""
        key, value = slots[..., : self.head_size], slots[..., self.head_size :]
        if missing := self.head_size - value.shape[-1]:
            value = key if missing == self.head_size else torch.nn.functional.pad(value, (0, missing))
        return key, value

    def _by_head(self, tokens: torch.Tensor, tile: Tile) -> torch.Tensor:
        """A view as `[sequences, heads, queries, head_size]`.

        In a decode, the heads that share their keys pose as the queries of one head, which reads them once.
        """
        if tokens.shape[0] == tile.num_sequences:
            return tokens.view(tile.num_sequences, self.num_kv_heads, -1, tokens.shape[-1])
        return tokens.view(tile.num_sequences, -1, self.num_heads, tokens.shape[-1]).transpose(1, 2)


class SinkTorchPagedImpl(TorchPagedImpl):
    """Adds the pinned tokens that have left the window, as `kernels.sink_attention` does on a GPU."""

    def pin(self, layer: torch.nn.Module, sinks: Sinks, *gpu_resources: Any) -> None:
        self.pinned, self.sliding_window = sinks, (sinks.window - 1, 0)


def _token_rows(kv_cache: torch.Tensor) -> tuple[torch.Tensor, CacheShape]:
    """A view as `[rows, kv_heads, key | value]` in which each token has a row, however blocks are padded."""
    if kv_cache.element_size() == 1:
        kv_cache = kv_cache.view(torch.uint8)
    size, strides, shape = _row_layout(kv_cache.shape, kv_cache.stride())
    return kv_cache.as_strided(size, strides), shape


@functools.cache
def _row_layout(size: torch.Size, strides: tuple[int, ...]) -> tuple[tuple, tuple, CacheShape]:
    num_blocks, num_heads, block_size, width = size
    block_stride, head_stride, token_stride, channel_stride = strides
    row_stride = math.gcd(block_stride, token_stride)
    shape = CacheShape(block_size, block_stride // row_stride, token_stride // row_stride)
    num_rows = (num_blocks - 1) * shape.rows_a_block + (block_size - 1) * shape.rows_a_token + 1
    return (num_rows, num_heads, width), (row_stride, head_stride, channel_stride), shape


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

    @classmethod
    def supports_mm_prefix(cls) -> bool:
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
