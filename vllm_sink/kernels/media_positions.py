"""Each token's M-RoPE positions, and how far its query turns back to meet the pinned keys.

An image takes fewer positions than tokens, so neither follows from a token's index. Against pinned keys, all
axes of the query at index t go back by

    max(0, floor(t - window + 1) - pin_end, highest(t) - (trained_length - 1))

`floor(j)` is the lowest position of token j or any later one, and `pin_end` is one past the pin's highest.
That closes the gap that eviction left. On text it is the policy's usual rule.
"""

import triton
import triton.language as tl

# What the kernel knows of each request. Its table is `[axes + 1, stop - start]`, with the floors last. It
# covers the tokens from `start` to `stop`, and each later token is text at its index plus `delta`.
FIELDS = ("table_address", "start", "stop", "delta", "pin_end")
_NUM_FIELDS = tl.constexpr(len(FIELDS))


@triton.jit
def _look_up(row, indices, start, stop, delta):  # type: ignore[no-untyped-def]
    is_listed = (indices >= start) & (indices < stop)
    return tl.where(is_listed, tl.load(row + (indices - start), is_listed, other=0), indices + delta)


@triton.jit(do_not_specialize_on_alignment=["slots", "query_starts", "token_indices", "requests"])
def place_tokens_kernel(  # type: ignore[no-untyped-def]
    slots,
    query_starts,
    token_indices,
    requests,
    positions,
    distances,
    POSITIONS_STRIDE: tl.constexpr,
    NUM_AXES: tl.constexpr,
    WINDOW: tl.constexpr,
    TRAINED_LENGTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program a batch row. `slots` maps rows to the worker's request slots."""
    row = tl.program_id(0)
    fields = requests + tl.load(slots + row) * _NUM_FIELDS
    table = tl.load(fields).to(tl.pointer_type(tl.int32))
    start, stop = tl.load(fields + 1), tl.load(fields + 2)
    delta, pin_end = tl.load(fields + 3), tl.load(fields + 4)
    end_token = tl.load(query_starts + row + 1)
    for first in range(tl.load(query_starts + row), end_token, TILE):
        tokens = first + tl.arange(0, TILE)
        is_token = tokens < end_token
        indices = tl.load(token_indices + tokens, is_token, other=0)
        oldest = tl.maximum(indices - (WINDOW - 1), 0)
        floors = _look_up(table + NUM_AXES * (stop - start), oldest, start, stop, delta)
        distance = tl.maximum(floors - pin_end, 0)
        for axis in range(NUM_AXES):
            position = _look_up(table + axis * (stop - start), indices, start, stop, delta)
            tl.store(positions + axis * POSITIONS_STRIDE + tokens, position, is_token)
            distance = tl.maximum(distance, position - (TRAINED_LENGTH - 1))
        tl.store(distances + tokens, distance, is_token)
