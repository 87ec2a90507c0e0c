"""How the sink kernel's work is cut into programs."""

from typing import NamedTuple

import triton

# The merge is compiled for up to this few parts a row, and for up to this many.
FEW_PARTS, MAX_PARTS = 4, 32
# Enough to fill a large GPU a few times over. A batch with fewer programs splits its pins among more.
TARGET_PROGRAMS = 1024
# A program has registers for the latent values of this many heads.
MAX_LATENT_GROUP = 16


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        # Left to itself, NVIDIA's assembler would rather spill a few registers than use more than 128.
        registers = {} if isinstance(_architecture(), str) else {"maxnreg": 255}
        return {"num_warps": self.warps, "num_stages": self.stages, **registers}


def padded_channels(head_size: int) -> int:
    return max(16, triton.next_power_of_2(head_size))


def tilings(group: int, channels: int, element_size: int) -> tuple[Tiling, Tiling]:
    """For decodes, which have few rows to fill a tile with, and for prefills, whose rows share each key.

    Each is the largest that neither spills registers nor passes the GPU's shared memory.
    """
    architecture = _architecture()
    # Block ids are loaded two stages before keys, so two buffers of keys take five stages. AMD GPUs have
    # room for one.
    stages = 2 if isinstance(architecture, str) else 5
    if element_size == 4 or architecture == 75 or channels > 256:
        # Without matrix instructions, or with the widest heads, only the least tile fits.
        decode = prefill = Tiling(16, 16, 8, stages)
    elif channels == 256:
        decode, prefill = Tiling(16, 32, 8, stages), Tiling(32, 16, 8, stages)
    else:
        decode = Tiling(16, 64, 4, stages)
        # Unpacking fp8 takes registers too.
        rows = 64 if element_size == 1 and architecture not in (90, 100) else 128
        prefill = Tiling(rows, 64 if architecture == 90 else 32, 8, stages)
    least_rows = triton.next_power_of_2(group)
    return decode._replace(rows=max(decode.rows, least_rows)), prefill._replace(
        rows=max(prefill.rows, least_rows)
    )


def _architecture() -> int | str:
    """90 for an H100, "gfx942" for an MI300."""
    return 80 if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target().arch


def count_parts(num_programs: int, key_tiles: int, has_edge: bool, room: int) -> int:
    """How many programs share each row's keys: one for the edge, if any, and the others for the pin.

    `key_tiles` is the longest pin in tiles, and `room` the parts a row that the scratch space holds.
    """
    assert room >= 2 or not has_edge, "`parts_to_reserve` was given too few tokens"
    wanted = has_edge + min(TARGET_PROGRAMS // num_programs, key_tiles)
    return max(1 + has_edge, min(wanted, MAX_PARTS, room))


def merged_rows(max_parts: int, channels: int) -> int:
    """How many rows one program of the merge finishes."""
    return max(1, 4096 // (max_parts * channels))


def parts_to_reserve(num_heads: int, max_edge_tokens: int) -> int:
    """A step with an edge needs two parts for each row. Others make do with the room that there is."""
    return max(2 * num_heads * max_edge_tokens, 64 * TARGET_PROGRAMS)
