"""Attention to the pinned tokens, merged in place into the attention to the window.

StreamingLLM rotates every cached key to its place in the cache on every step. RoPE depends only on distance,
so turning the query back instead gives the same scores and leaves the cache as vLLM wrote it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from vllm_sink.kernels.rotation import RADIANS_PER_PHASE_UNIT, Rotation

_RADIANS_PER_PHASE_UNIT = tl.constexpr(RADIANS_PER_PHASE_UNIT)


@dataclass(frozen=True)
class Sinks:
    """What one layer needs in order to attend to pinned tokens."""

    pins: torch.Tensor
    """Pinned tokens of each row of the batch. Refilled in place, so CUDA graphs may capture it."""
    window: int
    trained_length: int
    rotation: Rotation


@triton.jit
def _find_request(query_starts, num_requests, tile, TILE_TOKENS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Request r owns the tiles from `query_starts[r] // TILE_TOKENS + r` on."""
    request = -1
    # One wide load, where a binary search would wait for memory ten times.
    for first in range(0, num_requests, 256):
        requests = first + tl.arange(0, 256)
        exists = requests < num_requests
        first_tiles = tl.load(query_starts + requests, exists, other=0) // TILE_TOKENS + requests
        request += tl.sum((exists & (first_tiles <= tile)).to(tl.int32))
    return request


@triton.jit
def _load_turned_back(  # type: ignore[no-untyped-def]
    query_rows, mask, distances, turns, channels, NUM_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """`Rotation.apply(query, -distances)`; channels beyond the pairs turn by zero."""
    query = tl.load(query_rows[:, None] + channels[None, :], mask, other=0.0)
    if NUM_PAIRS > 0:
        if INTERLEAVED:
            is_first = channels % 2 == 0
            pairs = channels // 2
            partners = channels ^ 1
        else:
            is_first = channels < NUM_PAIRS
            pairs = channels % NUM_PAIRS
            partners = tl.where(is_first, channels + NUM_PAIRS, channels - NUM_PAIRS)
        is_rotary = channels < 2 * NUM_PAIRS
        partner = tl.load(query_rows[:, None] + partners[None, :], mask & is_rotary[None, :], other=0.0)
        phases = (distances.to(tl.int64)[:, None] * tl.load(turns + pairs, is_rotary, other=0)[None, :]) >> 32
        angles = phases.to(tl.int32).to(tl.float32) * _RADIANS_PER_PHASE_UNIT
        sines = tl.where(is_first[None, :], 1.0, -1.0) * tl.sin(angles)
        query = (query.to(tl.float32) * tl.cos(angles) + partner.to(tl.float32) * sines).to(query.dtype)
    return query


@triton.jit(do_not_specialize=["num_requests", "lse_head_stride"])
def merge_sinks_kernel(  # type: ignore[no-untyped-def]
    output,
    lse,
    query,
    kv_cache,
    block_table,
    query_starts,
    seq_lens,
    pins,
    turns,
    key_scale,
    value_scale,
    num_requests,
    lse_head_stride,
    LSE_TOKEN_STRIDE: tl.constexpr,
    OUTPUT_STRIDES: tl.constexpr,
    QUERY_STRIDES: tl.constexpr,
    CACHE_STRIDES: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    TRAINED_LENGTH: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NUM_KEY_SCALES: tl.constexpr,
    NUM_VALUE_SCALES: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    """One program serves a few tokens of one request, for all query heads of one KV head."""
    TILE_TOKENS: tl.constexpr = TILE_ROWS // GROUP
    tile, kv_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    request = _find_request(query_starts, num_requests, tile, TILE_TOKENS)
    query_start, query_end = tl.load(query_starts + request), tl.load(query_starts + request + 1)
    first_token = query_start + (tile - query_start // TILE_TOKENS - request) * TILE_TOKENS
    end_token = tl.minimum(first_token + TILE_TOKENS, query_end)
    token_to_position = tl.load(seq_lens + request) - query_end
    pin = tl.load(pins + request)
    num_sinks = tl.minimum(pin, end_token + token_to_position - WINDOW)
    if (first_token >= end_token) | (num_sinks <= 0):
        return

    rows, channels = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_CHANNELS)
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    positions = tokens + token_to_position
    is_live = (tokens < end_token) & (positions >= WINDOW)
    is_channel = channels < HEAD_SIZE
    mask = is_live[:, None] & is_channel[None, :]

    distances = tl.maximum(positions - (tl.minimum(pin + WINDOW, TRAINED_LENGTH) - 1), 0)
    query_rows = query + tokens * QUERY_STRIDES[0] + heads * QUERY_STRIDES[1]
    turned = _load_turned_back(query_rows, mask, distances, turns, channels, NUM_PAIRS, INTERLEAVED)
    score_scale = SCALE
    if NUM_KEY_SCALES > 0:
        score_scale *= tl.load(key_scale + kv_head % NUM_KEY_SCALES)
    output_scale = 1.0
    if NUM_VALUE_SCALES > 0:
        output_scale *= tl.load(value_scale + kv_head % NUM_VALUE_SCALES)

    # The online softmax starts from the window: one term whose logit is its log-sum-exp.
    outputs = output + (tokens * OUTPUT_STRIDES[0] + heads * OUTPUT_STRIDES[1])[:, None] + channels[None, :]
    weighted = tl.load(outputs, mask, other=0.0).to(tl.float32) / output_scale
    top = tl.load(lse + heads * lse_head_stride + tokens * LSE_TOKEN_STRIDE, is_live, other=0.0)
    total = tl.full((TILE_ROWS,), 1.0, tl.float32)
    block_ids = block_table + request.to(tl.int64) * TABLE_STRIDE
    for first_sink in range(0, num_sinks, TILE_KEYS):
        sinks = first_sink + tl.arange(0, TILE_KEYS)
        is_sink = sinks < num_sinks
        blocks = tl.load(block_ids + sinks // BLOCK_SIZE, is_sink, other=0).to(tl.int64)
        offsets = (sinks % BLOCK_SIZE).to(tl.int64) * CACHE_STRIDES[2]
        slots = kv_cache + blocks * CACHE_STRIDES[0] + kv_head * CACHE_STRIDES[1] + offsets
        cache_mask = is_sink[:, None] & is_channel[None, :]
        keys = tl.load(slots[:, None] + channels[None, :], cache_mask, other=0.0).to(turned.dtype)
        values = tl.load(slots[:, None] + HEAD_SIZE + channels[None, :], cache_mask, other=0.0)

        scores = tl.dot(turned, tl.trans(keys), input_precision="ieee") * score_scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2.0 * tl.sigmoid(scores * (2.0 / SOFT_CAP)) - 1.0)
        # A pinned token that is still inside the window has been counted there.
        has_left_window = is_sink[None, :] & (sinks[None, :] <= positions[:, None] - WINDOW)
        scores = tl.where(has_left_window, scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(turned.dtype),
            values.to(turned.dtype),
            weighted * decay[:, None],
            input_precision="ieee",
        )
        top = new_top
    tl.store(outputs, (weighted * (output_scale / total)[:, None]).to(output.dtype.element_ty), mask)


def kernel_launch(
    output: torch.Tensor,
    lse: torch.Tensor,
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: torch.Tensor,
    seq_lens: torch.Tensor,
    sinks: Sinks,
    *,
    scale: float,
    soft_cap: float = 0.0,
    key_scale: torch.Tensor | None = None,
    value_scale: torch.Tensor | None = None,
    is_prefill: bool | None = None,
) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid and arguments of `merge_sinks_kernel`. They depend on shapes alone, as CUDA graphs need.

    `output` and `query` are `[tokens, heads, head_size]`, `lse` is `[heads, tokens]` in natural logs, and
    `kv_cache` is `[blocks, kv_heads, block_size, key | value]`. The scales are those of an fp8 cache.
    """
    num_tokens, num_heads, head_size = query.shape
    _, num_kv_heads, block_size, _ = kv_cache.shape
    num_requests = query_starts.shape[0] - 1
    group = num_heads // num_kv_heads
    tile_channels = max(16, triton.next_power_of_2(head_size))
    if is_prefill is None:
        is_prefill = num_tokens > 16 * num_requests
    # Prefills share each pinned key among more rows; decodes have no rows to fill a larger tile with.
    tile_rows = max(64 if is_prefill and tile_channels <= 256 else 16, triton.next_power_of_2(group))
    grid = (num_tokens // (tile_rows // group) + num_requests, num_kv_heads)
    return grid, {
        "output": output,
        "lse": lse,
        "query": query,
        "kv_cache": kv_cache,
        "block_table": block_table,
        "query_starts": query_starts,
        "seq_lens": seq_lens,
        "pins": sinks.pins,
        "turns": sinks.rotation.turns,
        "key_scale": key_scale,
        "value_scale": value_scale,
        "num_requests": num_requests,
        "lse_head_stride": lse.stride(0),
        "LSE_TOKEN_STRIDE": lse.stride(1),
        "OUTPUT_STRIDES": output.stride(),
        "QUERY_STRIDES": query.stride(),
        "CACHE_STRIDES": kv_cache.stride(),
        "TABLE_STRIDE": block_table.stride(0),
        "SCALE": scale,
        "SOFT_CAP": float(soft_cap),
        "WINDOW": sinks.window,
        "TRAINED_LENGTH": sinks.trained_length,
        "NUM_PAIRS": sinks.rotation.turns.shape[0],
        "INTERLEAVED": sinks.rotation.interleaved,
        "NUM_KEY_SCALES": 0 if key_scale is None else key_scale.numel(),
        "NUM_VALUE_SCALES": 0 if value_scale is None else value_scale.numel(),
        "GROUP": group,
        "HEAD_SIZE": head_size,
        "BLOCK_SIZE": block_size,
        "TILE_ROWS": tile_rows,
        "TILE_KEYS": max(16, min(64, 8192 // tile_channels)),
        "TILE_CHANNELS": tile_channels,
    }


def merge_sinks(*args: Any, **kwargs: Any) -> None:
    """Add the pinned tokens to a window's attention output. Takes the arguments of `kernel_launch`."""
    grid, arguments = kernel_launch(*args, **kwargs)
    merge_sinks_kernel[grid](**arguments)


def compile_merge_sinks(*args: Any, **kwargs: Any) -> None:
    """Compile both forms of the kernel for tensors laid out like these, so that no request waits for one."""
    for is_prefill in (False, True):
        grid, arguments = kernel_launch(*args, **kwargs, is_prefill=is_prefill)
        merge_sinks_kernel.warmup(grid=grid, **arguments)
