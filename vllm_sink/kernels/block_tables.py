"""Copy the block-table columns that a step can read, at a cost that does not depend on stream length."""

import triton
import triton.language as tl


@triton.jit
def _group_table(table_addresses, group):  # type: ignore[no-untyped-def]
    return tl.load(table_addresses + group).to(tl.pointer_type(tl.int32))


@triton.jit
def _copy_columns(source, target, start, end, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    for first in range(start, end, TILE):
        columns = first + tl.arange(0, TILE)
        tl.store(target + columns, tl.load(source + columns, columns < end), columns < end)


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
    first_live = tl.maximum(window_start // block_size, num_pinned)

    _copy_columns(source, target, 0, num_pinned, TILE)
    _copy_columns(source, target, first_live, end, TILE)


@triton.jit(
    do_not_specialize=["leaves_edge"],
    do_not_specialize_on_alignment=["block_table", "query_starts", "seq_lens"],
)
def narrow_table_kernel(  # type: ignore[no-untyped-def]
    block_table,
    query_starts,
    seq_lens,
    narrow_table,
    narrow_lens,
    leaves_edge,
    TABLE_STRIDE: tl.constexpr,
    NARROW_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    """One program a batch row, which it makes a short sequence of the blocks that hold its window.

    With `leaves_edge` those are the whole blocks that every query of the step sees, and need no mask.
    """
    row = tl.program_id(0).to(tl.int64)
    seq_len = tl.load(seq_lens + row)
    if leaves_edge != 0:
        first_column = tl.cdiv(tl.maximum(seq_len - WINDOW, 0), BLOCK_SIZE)
    else:
        first_position = seq_len - (tl.load(query_starts + row + 1) - tl.load(query_starts + row))
        first_column = tl.maximum(first_position - (WINDOW - 1), 0) // BLOCK_SIZE
    narrow_len = seq_len - first_column * BLOCK_SIZE
    tl.store(narrow_lens + row, narrow_len)

    source, target = block_table + row * TABLE_STRIDE + first_column, narrow_table + row * NARROW_STRIDE
    num_columns = tl.cdiv(narrow_len, BLOCK_SIZE)
    # Kernels load whole tiles, even for padding, so the columns after the last point at the null block.
    for first in range(0, num_columns + TILE // 8, TILE):
        columns = first + tl.arange(0, TILE)
        block_ids = tl.load(source + columns, columns < num_columns, other=0)
        tl.store(target + columns, block_ids, columns < NARROW_STRIDE)
