"""The prefill of latent attention, which expands the latents in view into keys and values, as vLLM's does.

vLLM would expand the whole stream, and has no window. This expands the pin and the window, and then attends
as any other layer does: FlashAttention on the window, and the sink kernel on the pin.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.utils.math_utils import cdiv, round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import flash_attn

from vllm_sink.kernels.sink_layer import Parts, Scratch, SinkLayer, Sinks, Step

# The sink kernel reads expanded pins as a paged cache with blocks of this size.
PAGE_TOKENS = 64


class Expansion(NamedTuple):
    """Requests that are expanded together: first all their pins, in whole pages, then all their windows."""

    queries: slice
    blocks: torch.Tensor
    offsets: torch.Tensor
    """With `blocks`, where each token's latent lies in the cache."""
    windows: slice
    window_starts: torch.Tensor
    longest_window: int
    step: Step


class ExpandedPrefill:
    def __init__(self, layer: MLAAttention, sinks: Sinks, scratch: Scratch, config: VllmConfig) -> None:
        self._layer, self._sinks = layer, sinks
        self._sink_layer = SinkLayer(sinks, scratch, layer.scale)
        self._slot_size = layer.qk_head_dim + layer.v_head_dim
        self.flash_version = flash_attn.get_flash_attn_version(
            head_size=layer.qk_head_dim, head_size_v=layer.v_head_dim
        )
        # vLLM sets this much aside for its own expansion. A longer window fits by taking fewer heads at once.
        reserved = layer.chunked_prefill_workspace_size * layer.num_heads
        reserved *= layer.qk_nope_head_dim + layer.v_head_dim
        longest = sinks.max_pin + sinks.window + config.scheduler_config.max_num_batched_tokens
        most_heads = max(reserved // (longest * self._slot_size), 1)
        self._num_heads = largest_divisor(layer.num_heads, most_heads)
        self._max_tokens = max(reserved // (self._num_heads * self._slot_size), longest)
        self._unreserved = self._max_tokens * (layer.head_size + self._num_heads * self._slot_size) - reserved

    def claim_memory(self) -> None:
        """For a moment, while vLLM measures what a step takes."""
        self._layer.W_UV.new_empty(max(self._unreserved, 0))

    def plan(
        self, batch: CommonAttentionMetadata, first_row: int, pins: np.ndarray, block_size: int
    ) -> Iterator[Expansion]:
        """For the rows from `first_row` on. It serves every layer of their KV cache group."""
        starts = batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1]
        seq_lens = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        pins, window = pins[: batch.num_reqs], self._sinks.window
        num_pinned = np.clip(seq_lens - window, 0, pins)
        num_recent = np.minimum(seq_lens, np.diff(starts) + window - 1)
        ends = np.cumsum([0, *(round_up(num_pinned, PAGE_TOKENS) + num_recent)])
        row = first_row
        while row < batch.num_reqs:
            end = max(int(np.searchsorted(ends, ends[row] + self._max_tokens, "right")) - 1, row + 1)
            rows = slice(row, end)
            queries = slice(int(starts[row] - starts[first_row]), int(starts[end] - starts[first_row]))
            counts = np.diff(starts)[rows], seq_lens[rows], pins[rows], num_pinned[rows], num_recent[rows]
            yield self._plan_rows(queries, batch.block_table_tensor[rows], block_size, *counts)
            row = end

    def _plan_rows(
        self,
        queries: slice,
        block_table: torch.Tensor,
        block_size: int,
        query_lens: np.ndarray,
        seq_lens: np.ndarray,
        pins: np.ndarray,
        num_pinned: np.ndarray,
        num_recent: np.ndarray,
    ) -> Expansion:
        device, rows, pages = block_table.device, np.arange(len(pins)), cdiv(num_pinned, PAGE_TOKENS)
        windows = slice(int(pages.sum()) * PAGE_TOKENS, int(pages.sum() * PAGE_TOKENS + num_recent.sum()))
        # Runs of consecutive tokens. Each is filled up to its size with copies of its last.
        sizes = np.concatenate((pages * PAGE_TOKENS, num_recent))
        sizes[-1] += -windows.stop % PAGE_TOKENS
        firsts = np.concatenate((0 * rows, seq_lens - num_recent))
        lasts = np.concatenate((num_pinned, seq_lens)) - 1
        runs = np.stack((sizes, np.tile(rows, 2), firsts - _starts(sizes)[:-1], lasts))
        runs = async_tensor_h2d(runs, device, torch.int64)
        of_row, shifts, limits = runs[1:].repeat_interleave(runs[0], dim=1, output_size=int(sizes.sum()))
        positions = torch.minimum(torch.arange(len(shifts), device=device) + shifts, limits)

        by_row = _starts(query_lens), _starts(num_recent), _starts(pages)[:-1], seq_lens, pins
        query_starts, window_starts, first_pages, lengths, row_pins = (
            async_tensor_h2d(values.astype(np.int32), device) for values in by_row
        )
        # The kernel is compiled for the table's width.
        width = max(cdiv(self._sinks.max_pin, PAGE_TOKENS), int(pages.max()), 1)
        table = first_pages[:, None] + torch.arange(width, dtype=torch.int32, device=device)
        step = Step(table, query_starts, lengths, lengths, int(query_lens.max()), False, row_pins)
        blocks, offsets = block_table[of_row, positions // block_size].long(), positions % block_size
        return Expansion(queries, blocks, offsets, windows, window_starts, int(num_recent.max()), step)

    def attend(
        self, query: torch.Tensor, kv_cache: torch.Tensor, expansion: Expansion, output: torch.Tensor
    ) -> None:
        """`query` and `output` are `[tokens, heads, channels]`."""
        layer = self._layer
        latents = kv_cache[expansion.blocks, expansion.offsets]
        latents, rotary_keys = latents.split((layer.kv_lora_rank, layer.qk_rope_head_dim), dim=-1)
        latents = latents.expand(self._num_heads, -1, -1)
        slots = query.new_empty(len(rotary_keys), self._num_heads, self._slot_size)
        slots[..., layer.qk_nope_head_dim : layer.qk_head_dim] = rotary_keys[:, None]
        by_head, pages = slots.transpose(0, 1), slots.unflatten(0, (-1, PAGE_TOKENS)).transpose(1, 2)
        for first in range(0, layer.num_heads, self._num_heads):
            heads = slice(first, first + self._num_heads)
            torch.bmm(latents, layer.W_UK_T[heads].mT, out=by_head[..., : layer.qk_nope_head_dim])
            torch.bmm(latents, layer.W_UV[heads], out=by_head[..., layer.qk_head_dim :])
            queries, outputs = query[expansion.queries, heads], output[expansion.queries, heads]
            window = functools.partial(self.attend_to_window, queries, slots, expansion, outputs)
            self._sink_layer.attend(queries, pages, expansion.step, outputs, window)

    def attend_to_window(
        self, query: torch.Tensor, slots: torch.Tensor, expansion: Expansion, output: torch.Tensor
    ) -> Parts:
        slots, key_size, value_size = slots[expansion.windows], query.shape[-1], output.shape[-1]
        # FlashAttention 2 needs values as wide as keys. It gets the end of each key too, to no effect.
        is_widened = self.flash_version == 2 and value_size < key_size
        result, lse = flash_attn.flash_attn_varlen_func(
            q=query,
            k=slots[..., :key_size],
            v=slots[..., -(key_size if is_widened else value_size) :],
            out=None if is_widened else output,
            cu_seqlens_q=expansion.step.query_starts,
            max_seqlen_q=expansion.step.max_query_len,
            cu_seqlens_k=expansion.window_starts,
            max_seqlen_k=expansion.longest_window,
            softmax_scale=self._layer.scale,
            causal=True,
            window_size=[self._sinks.window - 1, 0],
            fa_version=self.flash_version,
            return_softmax_lse=True,
        )
        if is_widened:
            output.copy_(result[..., -value_size:])
        return Parts(output, lse)


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, min(number, limit) + 1) if number % divisor == 0)


def _starts(sizes: np.ndarray) -> np.ndarray:
    """Of pieces that lie one after another, and the end of the last."""
    return np.concatenate(([0], np.cumsum(sizes)))


# They make the matrices that expand a latent, and set memory aside for its result.
RELIES_ON = (
    "vllm.model_executor.layers.attention.mla_attention:MLAAttention.process_weights_after_loading",
    "vllm.model_executor.layers.attention.mla_attention:MLAAttention.forward_impl",
)
