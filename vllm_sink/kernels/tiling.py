"""How the sink kernel's work is cut into programs."""

from typing import NamedTuple

import triton

# The merge is compiled for up to this few parts a row, and for up to this many.
FEW_PARTS, MAX_PARTS = 4, 32
# Enough to fill a large GPU a few times over. A batch with fewer programs splits its pins among more.
TARGET_PROGRAMS = 1024


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def padded_channels(head_size: int) -> int:
    return max(16, triton.next_power_of_2(head_size))


def tilings(group: int, channels: int, element_size: int) -> tuple[Tiling, Tiling]:
    """For decodes, which have few rows to fill a tile with, and for prefills, whose rows share each key."""
    keys = max(16, min(64, 2**14 // (channels * element_size)))
    # Block ids are loaded one stage before keys, so two buffers of keys take five stages.
    stages = 5
    least_rows = max(16, triton.next_power_of_2(group))
    large_rows = 64 if channels <= 256 and element_size == 2 else 16
    return (
        Tiling(least_rows, keys, 4 if channels <= 128 else 8, stages),
        Tiling(max(least_rows, large_rows), keys, 4 if channels <= 128 else 8, stages),
    )


def count_parts(num_programs: int, has_edge: bool, room: int) -> int:
    """How many programs share each row's keys: one for the edge, if any, and the others for the pin."""
    wanted = has_edge + max(1, TARGET_PROGRAMS // num_programs)
    return max(1 + has_edge, min(wanted, MAX_PARTS, room))


def parts_to_reserve(num_heads: int, max_edge_tokens: int) -> int:
    """A step with an edge needs two parts for each row. Others make do with the room that there is."""
    return max(2 * num_heads * max_edge_tokens, 64 * TARGET_PROGRAMS)
