"""The Triton kernels that add what stock attention left out: the pinned tokens and the window's edge.

StreamingLLM rotates every cached key to its place in the cache on every step. RoPE depends only on distance,
so turning the query back instead gives the same scores and leaves the cache as vLLM wrote it.

A *row* is one head of one token. Each row's softmax comes in *parts*: the stock kernel's, and one from each
program that scored some keys for it. `sink_layer.py` chooses the launches.

Where RoPE turns the end of a head, the channels before it are its *plain* part, with a product of their own.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from vllm_sink.kernels.turn_back import load_turned_back

_LOG2_E = tl.constexpr(math.log2(math.e))
# Below any score, yet finite, so that a row which sees no key gets no NaN.
_NO_SCORE = tl.constexpr(-1e30)


class Layout(NamedTuple):
    """What is fixed for one layer. The kernels are compiled for it."""

    window: int
    trained_length: int
    num_pairs: int
    interleaved: bool
    scale: float
    soft_cap: float
    num_query_scales: int
    num_key_scales: int
    num_value_scales: int
    num_heads: int
    group: int
    """Query heads that share a KV head."""
    head_size: int
    """Without the plain part."""
    channels: int
    """The head size, rounded up to a power of two."""
    plain_size: int
    plain_channels: int
    value_size: int
    value_channels: int
    value_start: int
    """In a token's slot of the cache. It is 0 for latent attention, whose plain keys are its values."""
    block_size: int
    query_token_stride: int
    query_head_stride: int
    plain_token_stride: int
    output_token_stride: int
    output_head_stride: int
    cache_block_stride: int
    cache_head_stride: int
    cache_token_stride: int
    table_stride: int


@triton.jit
def _find_tile(query_starts, num_requests, max_query_len, TILE_TOKENS: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's request, and which of that request's tiles of tokens it serves."""
    tile = tl.program_id(0)
    request, index = tile, 0
    if max_query_len > TILE_TOKENS:
        # Request r owns the tiles from `query_starts[r] // TILE_TOKENS + r` on. One wide load finds it,
        # where a binary search would wait for memory ten times.
        request = -1
        for first in range(0, num_requests, 256):
            requests = first + tl.arange(0, 256)
            exists = requests < num_requests
            first_tiles = tl.load(query_starts + requests, exists, other=0) // TILE_TOKENS + requests
            request += tl.sum((exists & (first_tiles <= tile)).to(tl.int32))
        index = tile - tl.load(query_starts + request) // TILE_TOKENS - request
    return request, index


@triton.jit
def _output_rows(output, tokens, heads, LAYER: tl.constexpr):  # type: ignore[no-untyped-def]
    return output + tokens.to(tl.int64) * LAYER.output_token_stride + heads * LAYER.output_head_stride


@triton.jit
def _load_rows(rows, is_row, SIZE: tl.constexpr, CHANNELS: tl.constexpr):  # type: ignore[no-untyped-def]
    channels = tl.arange(0, CHANNELS)
    return tl.load(rows[:, None] + channels[None, :], is_row[:, None] & (channels < SIZE)[None, :], other=0.0)


@triton.jit
def _store_rows(rows, values, is_row, LAYER: tl.constexpr):  # type: ignore[no-untyped-def]
    channels = tl.arange(0, LAYER.value_channels)
    mask = is_row[:, None] & (channels < LAYER.value_size)[None, :]
    tl.store(rows[:, None] + channels[None, :], values.to(rows.dtype.element_ty), mask)


@triton.jit
def _sum_parts(values, tops, sums, rows, num_parts, is_row, MAX_PARTS: tl.constexpr, LAYER: tl.constexpr):  # type: ignore[no-untyped-def]
    """The rows' weighted values, top score and sum of weights, from buffers laid out as `Parts`."""
    channels = tl.arange(0, LAYER.value_channels)
    parts = rows.to(tl.int64)[:, None] * num_parts + tl.arange(0, MAX_PARTS)[None, :]
    exists = is_row[:, None] & (tl.arange(0, MAX_PARTS) < num_parts)[None, :]
    part_tops = tl.load(tops + parts, exists, other=float("-inf"))
    part_sums = tl.load(sums + parts, exists, other=0.0)
    is_used = (part_tops > _NO_SCORE) & (part_sums > 0)
    mask = is_used[:, :, None] & (channels < LAYER.value_size)[None, None, :]
    part_values = tl.load(
        values + parts[:, :, None] * LAYER.value_channels + channels[None, None, :], mask, other=0.0
    )
    part_tops = tl.where(is_used, part_tops, _NO_SCORE)
    top = tl.max(part_tops, 1)
    weights = tl.exp(part_tops - top[:, None])
    total = tl.sum(tl.where(is_used, weights * part_sums, 0.0), 1)
    return tl.sum(part_values * weights[:, :, None], 1), top, total


@triton.jit
def _load_stock_part(  # type: ignore[no-untyped-def]
    values, tops, sums, tops_strides, tokens, heads, is_row, SEGMENTS: tl.constexpr, LAYER: tl.constexpr
):
    """Like `_sum_parts`, for what the stock kernel left. `tops_strides` are those of a log-sum-exp."""
    if sums is None:
        # A finished output, which counts as one key whose score is the log-sum-exp.
        rows = _output_rows(values, tokens, heads, LAYER)
        weighted = _load_rows(rows, is_row, LAYER.value_size, LAYER.value_channels).to(tl.float32)
        top = tl.load(tops + heads * tops_strides[0] + tokens * tops_strides[1], is_row, other=0.0)
        total = tl.full(top.shape, 1.0, tl.float32)
    else:
        rows = tokens * LAYER.num_heads + heads
        weighted, top, total = _sum_parts(values, tops, sums, rows, SEGMENTS, is_row, SEGMENTS, LAYER)
    return weighted, top, total


@triton.jit
def _add_parts(weighted, top, total, other_weighted, other_top, other_total):  # type: ignore[no-untyped-def]
    new_top = tl.maximum(top, other_top)
    weight, other_weight = tl.exp(top - new_top), tl.exp(other_top - new_top)
    weighted = weighted * weight[:, None] + other_weighted * other_weight[:, None]
    return weighted, total * weight + other_total * other_weight


@triton.jit
def _store_output(output, weighted, total, tokens, heads, is_row, LAYER: tl.constexpr):  # type: ignore[no-untyped-def]
    result = weighted * (1.0 / tl.where(is_row, total, 1.0))[:, None]
    _store_rows(_output_rows(output, tokens, heads, LAYER), result, is_row, LAYER)


@triton.jit
def _score_keys(  # type: ignore[no-untyped-def]
    query,
    plain_query,
    head_cache,
    block_ids,
    first_key,
    end_key,
    row_starts,
    row_ends,
    scale,
    slopes,
    unbiased_keys,
    weighted,
    top,
    total,
    TILE_KEYS: tl.constexpr,
    LAYER: tl.constexpr,
):
    """Carry an online softmax over `first_key .. end_key - 1`, of which each row sees its own range."""
    for tile in range(first_key // TILE_KEYS, tl.cdiv(end_key, TILE_KEYS)):
        indices = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        is_key = (indices >= first_key) & (indices < end_key)
        if LAYER.block_size % TILE_KEYS == 0:
            blocks = tl.load(block_ids + tile // (LAYER.block_size // TILE_KEYS))
        else:
            blocks = tl.load(block_ids + indices // LAYER.block_size, is_key, other=0)
        slots = head_cache + blocks.to(tl.int64) * LAYER.cache_block_stride
        slots += indices % LAYER.block_size * LAYER.cache_token_stride
        keys = _load_rows(slots + LAYER.plain_size, is_key, LAYER.head_size, LAYER.channels)
        values = _load_rows(slots + LAYER.value_start, is_key, LAYER.value_size, LAYER.value_channels)

        scores = tl.dot(query, tl.trans(keys.to(query.dtype)), input_precision="ieee")
        if plain_query is not None:
            if LAYER.value_start == 0:
                plain_keys = values
            else:
                plain_keys = _load_rows(slots, is_key, LAYER.plain_size, LAYER.plain_channels)
            scores = tl.dot(plain_query, tl.trans(plain_keys.to(query.dtype)), scores, input_precision="ieee")
        scores *= scale
        if LAYER.soft_cap > 0:
            scores = LAYER.soft_cap * (2.0 * tl.sigmoid(scores * (2.0 / LAYER.soft_cap)) - 1.0)
        if slopes is not None:
            scores += slopes[:, None] * (indices[None, :] - unbiased_keys[:, None])
        is_seen = (indices[None, :] >= row_starts[:, None]) & (indices[None, :] < row_ends[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores * _LOG2_E - (new_top * _LOG2_E)[:, None])
        decay = tl.exp2((top - new_top) * _LOG2_E)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(query.dtype), values.to(query.dtype), weighted * decay[:, None], input_precision="ieee"
        )
        top = new_top
    return weighted, top, total


@triton.jit(
    do_not_specialize=["num_requests", "max_query_len", "num_edge_parts", "head_stride", "token_stride"],
    do_not_specialize_on_alignment=["block_table", "query_starts", "seq_lens", "narrow_lens", "pins", "tops"],
)
def attend_to_sinks_kernel(  # type: ignore[no-untyped-def]
    plain_query,
    query,
    plain_head_stride,
    kv_cache,
    block_table,
    query_starts,
    seq_lens,
    narrow_lens,
    pins,
    token_distances,
    turns,
    alibi_slopes,
    query_scale,
    key_scale,
    value_scale,
    num_requests,
    max_query_len,
    num_edge_parts,
    output,
    values,
    tops,
    sums,
    head_stride,
    token_stride,
    LAYER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """One program serves a few tokens of one request, for all query heads of one KV head.

    With an `output`, it adds the whole pin to the stock part in `values`, `tops` and `sums`. Without one it
    writes a part there: the edge if `num_edge_parts` is 1 and it is the first, or else its share of the pin.
    """
    TILE_TOKENS: tl.constexpr = TILE_ROWS // LAYER.group
    kv_head, part, num_parts = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    request, tile = _find_tile(query_starts, num_requests, max_query_len, TILE_TOKENS)
    query_end, seq_len = tl.load(query_starts + request + 1), tl.load(seq_lens + request)
    query_start = tl.load(query_starts + request)
    first_token = query_start + tile * TILE_TOKENS
    pin, narrow_start = tl.load(pins + request), seq_len - tl.load(narrow_lens + request)
    end_token = tl.minimum(first_token + TILE_TOKENS, query_end)
    if first_token >= end_token:
        return

    # In this order a thread gets several heads of one token, and computes their angles once.
    rows = tl.arange(0, TILE_ROWS)
    tokens, heads = first_token + rows % TILE_TOKENS, kv_head * LAYER.group + rows // TILE_TOKENS
    is_row = (tokens < end_token) & (rows < TILE_TOKENS * LAYER.group)
    token_to_window = seq_len - query_end - (LAYER.window - 1)
    window_starts = tokens + token_to_window
    if part < num_edge_parts:
        first_key, end_key = tl.maximum(first_token + token_to_window, 0), narrow_start
        row_starts, row_ends = window_starts, tl.zeros_like(tokens) + end_key
        distances = tl.zeros_like(tokens)
    else:
        # A pinned token that is still inside the window has been counted there.
        num_sinks = tl.maximum(tl.minimum(pin, end_token - 1 + token_to_window), 0)
        share = tl.cdiv(num_sinks, (num_parts - num_edge_parts) * TILE_KEYS) * TILE_KEYS
        first_key = (part - num_edge_parts) * share
        end_key = tl.minimum(first_key + share, num_sinks)
        row_starts, row_ends = tl.zeros_like(tokens), tl.minimum(window_starts, end_key)
        if token_distances is None:
            cache = tl.minimum(pin + LAYER.window, LAYER.trained_length)
            distances = tl.maximum(window_starts + LAYER.window - cache, 0)
        else:
            distances = tl.load(token_distances + tokens, is_row, other=0)

    parts = (tokens * LAYER.num_heads + heads) * num_parts + part
    if output is None:
        if first_key >= end_key:
            tl.store(tops + parts, _NO_SCORE, is_row)
            return
    elif sums is None:  # noqa: SIM102 (Triton decides the outer test while it compiles)
        # With no key to add, an output that the stock kernel has finished is right as it is.
        if first_key >= end_key:
            return

    channels = tl.arange(0, LAYER.channels)
    mask = is_row[:, None] & (channels < LAYER.head_size)[None, :]
    query_rows = query + tokens.to(tl.int64) * LAYER.query_token_stride + heads * LAYER.query_head_stride
    turned = load_turned_back(
        query_rows, mask, distances, turns, channels, LAYER.num_pairs, LAYER.interleaved
    )
    plain, slopes = None, None
    if plain_query is not None:
        plain_rows = tokens.to(tl.int64) * LAYER.plain_token_stride + heads * plain_head_stride
        plain = _load_rows(plain_query + plain_rows, is_row, LAYER.plain_size, LAYER.plain_channels)
        plain = plain.to(turned.dtype)
    if alibi_slopes is not None:
        slopes = tl.load(alibi_slopes + heads, is_row, other=0.0)
    # vLLM's Triton kernel counts every query's ALiBi bias from the first query of its request's step.
    unbiased_keys = seq_len - (query_end - query_start) - distances
    scale = LAYER.scale
    if LAYER.num_query_scales > 0:
        scale *= tl.load(query_scale + kv_head % LAYER.num_query_scales)
    if LAYER.num_key_scales > 0:
        scale *= tl.load(key_scale + kv_head % LAYER.num_key_scales)
    weighted, top, total = _score_keys(
        turned,
        plain,
        kv_cache + kv_head.to(tl.int64) * LAYER.cache_head_stride,
        block_table + request.to(tl.int64) * LAYER.table_stride,
        first_key,
        end_key,
        row_starts,
        row_ends,
        scale,
        slopes,
        unbiased_keys,
        tl.zeros((TILE_ROWS, LAYER.value_channels), tl.float32),
        tl.full((TILE_ROWS,), _NO_SCORE, tl.float32),
        tl.zeros((TILE_ROWS,), tl.float32),
        TILE_KEYS,
        LAYER,
    )
    if LAYER.num_value_scales > 0:
        weighted *= tl.load(value_scale + kv_head % LAYER.num_value_scales)

    if output is None:
        _store_rows(values + parts * LAYER.value_channels, weighted, is_row, LAYER)
        tl.store(tops + parts, top, is_row)
        tl.store(sums + parts, total, is_row)
    else:
        stock = _load_stock_part(
            values, tops, sums, (head_stride, token_stride), tokens, heads, is_row, 1, LAYER
        )
        weighted, total = _add_parts(weighted, top, total, stock[0], stock[1], stock[2])
        _store_output(output, weighted, total, tokens, heads, is_row, LAYER)


@triton.jit(
    do_not_specialize=["num_requests", "num_tokens", "num_parts", "head_stride", "token_stride"],
    do_not_specialize_on_alignment=["query_starts", "stock_tops"],
)
def merge_parts_kernel(  # type: ignore[no-untyped-def]
    query_starts,
    num_requests,
    num_tokens,
    values,
    tops,
    sums,
    num_parts,
    output,
    stock_values,
    stock_tops,
    stock_sums,
    head_stride,
    token_stride,
    LAYER: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
):
    """One program finishes a few rows. A second launch, so that no program waits for another."""
    rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    tokens, heads = rows // LAYER.num_heads, rows % LAYER.num_heads
    # A CUDA graph's padding is loaded too, so that no load waits for this one.
    is_row, is_real = tokens < num_tokens, tokens < tl.load(query_starts + num_requests)
    stock = _load_stock_part(
        stock_values,
        stock_tops,
        stock_sums,
        (head_stride, token_stride),
        tokens,
        heads,
        is_row,
        SEGMENTS,
        LAYER,
    )
    weighted, top, total = _sum_parts(values, tops, sums, rows, num_parts, is_row, MAX_PARTS, LAYER)
    weighted, total = _add_parts(weighted, top, total, stock[0], stock[1], stock[2])
    _store_output(output, weighted, total, tokens, heads, is_row & is_real, LAYER)
