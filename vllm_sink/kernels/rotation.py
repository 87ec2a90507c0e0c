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

    The first `2 * len(turns)` channels of a head turn, in pairs (2i, 2i + 1) if `interleaved` and
    (i, i + len(turns)) otherwise. A layer without RoPE has no turns.
    """

    turns: torch.Tensor
    interleaved: bool = False

    def apply(self, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Turn `[tokens, heads, head_size]` by `[tokens]` positions, which may be negative."""
        num_pairs = len(self.turns)
        if self.interleaved:
            first, second = slice(0, 2 * num_pairs, 2), slice(1, 2 * num_pairs, 2)
        else:
            first, second = slice(0, num_pairs), slice(num_pairs, 2 * num_pairs)
        cos, sin = cos_sin(positions[:, None, None], self.turns)
        turned = heads.clone()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return turned
