"""RoPE angles that stay exact at any position.

A float32 product of position and frequency is 0.03 rad off at a million tokens. Here each frequency is a
64-bit fraction of a turn, so integer overflow does the reduction modulo one turn, without error.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import torch

_TAU = Fraction("6.283185307179586476925286766559005768394")
# The top 32 bits of a phase are kept: more than a float32 angle can hold.
RADIANS_PER_PHASE_UNIT = math.tau / 2**32


def turns_per_token(inv_freq: torch.Tensor) -> torch.Tensor:
    """Frequencies in radians a token, as signed 64-bit fractions of a turn on the same device."""
    turns = [round(Fraction(frequency) / _TAU * 2**64) for frequency in inv_freq.tolist()]
    wrapped = [(turn + 2**63) % 2**64 - 2**63 for turn in turns]
    return torch.tensor(wrapped, dtype=torch.int64, device=inv_freq.device)


def cos_sin(positions: torch.Tensor, turns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Float32 cosines and sines of unit magnitude. `positions` broadcasts against `turns`."""
    phases = (positions.to(torch.int64) * turns) >> 32
    angles = phases.to(torch.float32) * RADIANS_PER_PHASE_UNIT
    return angles.cos(), angles.sin()


@dataclass(frozen=True)
class Rotation:
    """How one layer turns its queries and keys with position.

    The first `2 * len(turns)` channels of a head turn, or the last if `at_end`. They pair up as (2i, 2i + 1)
    if `interleaved`, and as (i, i + len(turns)) otherwise. A layer without RoPE has no turns.
    """

    turns: torch.Tensor
    interleaved: bool = False
    at_end: bool = False

    def first_channel(self, head_size: int) -> int:
        return head_size - 2 * len(self.turns) if self.at_end else 0

    def apply(self, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Turn `[tokens, heads, head_size]` by `[tokens]` positions, which may be negative."""
        start = self.first_channel(heads.shape[-1])
        middle, end = start + len(self.turns), start + 2 * len(self.turns)
        if self.interleaved:
            first, second = slice(start, end, 2), slice(start + 1, end, 2)
        else:
            first, second = slice(start, middle), slice(middle, end)
        cos, sin = cos_sin(positions[:, None, None], self.turns)
        turned = heads.clone()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return turned
