"""Copies the block-table columns that a step can read, at a cost that does not depend on stream length."""

import triton
import triton.language as tl

# Attention kernels load whole tiles, and a masked NaN still spreads. So the columns just below the window,
# whose blocks may have a new owner, point at the null block. No FlashAttention tile is this long.
GUARD_TOKENS = tl.constexpr(512)


@triton.jit
def _group_table(table_addresses, group):  # type: ignore[no-untyped-def]
    return tl.load(table_addresses + group).to(tl.pointer_type(tl.int32))


@triton.jit(do_not_specialize=["num_requests"])
def gather_live_columns_kernel(  # type: ignore[no-untyped-def]
    slots,
    num_requests,
    source_addresses,
    target_addresses,
    table_strides,
    block_sizes,
    reaches,
    is_pinning,
    num_blocks,
    num_blocks_stride,
    num_computed_tokens,
    slot_pins,
    batch_pins,
    TILE: tl.constexpr,
):
    """One program a KV cache group and batch row. `slots` maps rows to the worker's request slots."""
    group, row = tl.program_id(0), tl.program_id(1)
    width = tl.load(table_strides + group)
    target = _group_table(target_addresses, group) + row * width
    tile = tl.arange(0, TILE)
    if row >= num_requests:
        # Padding has length zero, so only its first columns can be read.
        tl.store(target + tile, 0, tile < width)
        tl.store(batch_pins + row, 0, group == 0)
        return

    slot = tl.load(slots + row)
    source = _group_table(source_addresses, group) + slot * width
    pin = tl.load(slot_pins + slot)
    tl.store(batch_pins + row, pin, group == 0)

    block_size, reach = tl.load(block_sizes + group), tl.load(reaches + group)
    end = tl.load(num_blocks + group * num_blocks_stride + slot)
    num_pinned = tl.minimum(tl.cdiv(pin, block_size) * tl.load(is_pinning + group), end)
    # A reach of zero is full attention.
    window_start = tl.where(reach > 0, tl.maximum(tl.load(num_computed_tokens + slot) - reach, 0), 0)
    first_live = window_start // block_size
    first_guard = tl.maximum(tl.maximum(window_start - GUARD_TOKENS, 0) // block_size, num_pinned)

    for first in range(0, num_pinned, TILE):
        columns = first + tile
        tl.store(target + columns, tl.load(source + columns, columns < num_pinned), columns < num_pinned)
    for first in range(first_guard, end, TILE):
        columns = first + tile
        block_ids = tl.load(source + columns, (columns >= first_live) & (columns < end), other=0)
        tl.store(target + columns, block_ids, columns < end)
