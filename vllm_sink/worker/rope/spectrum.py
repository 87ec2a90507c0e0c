"""Reads the frequencies of a RoPE module from its own cosines and sines, whatever formula made them."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from vllm_sink.kernels.rotation import cos_sin, turns_per_token


class UnsupportedRope(ValueError):
    """The model's use of positions is not a rotation that we can reproduce. The message is the cause."""


def sample_positions(length: int) -> torch.Tensor:
    """Positions below `length` that determine a spectrum: 0, 1, a power of two, and the last as a check."""
    last = max(length - 1, 1)
    return torch.tensor([0, 1, min(1 << (last.bit_length() - 1), 1024), last])


@dataclass(frozen=True)
class Spectrum:
    """Each channel's frequency, and the factor that YaRN and LongRoPE put on cosines and sines."""

    turns: torch.Tensor
    magnitude: float

    @classmethod
    def read(cls, positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Self:
        """Fit float32 `[positions, channels]` values taken at `sample_positions`."""
        cos, sin = cos.cpu().double(), sin.cpu().double()
        angles = torch.atan2(sin, cos)
        # A float32 product with a power of two is exact, so that row gives every bit of a frequency once
        # position 1 has told how many whole turns it hides.
        power = positions[2]
        whole_turns = ((angles[1] * power - angles[2]) / math.tau).round()
        inv_freq = ((angles[2] + whole_turns * math.tau) / power).float()
        spectrum = cls(turns_per_token(inv_freq), cos[0, 0].item())

        expected = torch.stack(cos_sin(positions[:, None], spectrum.turns)) * spectrum.magnitude
        float32_drift = 1e-4 + 1e-6 * positions[:, None] * inv_freq.abs()
        if not ((torch.stack((cos, sin)) - expected).abs() <= float32_drift).all():
            raise UnsupportedRope("its RoPE angles are not proportional to position")
        return spectrum


class ExactCosSin(torch.nn.Module):
    """The cosines and sines of a spectrum at any positions, with no table and no host synchronisation."""

    turns: torch.Tensor
    axes: torch.Tensor | None

    def __init__(self, spectrum: Spectrum, device: torch.device, axes: torch.Tensor | None = None) -> None:
        """Under M-RoPE, `axes` says which of a token's positions each channel turns by."""
        super().__init__()
        self.register_buffer("turns", spectrum.turns.to(device), persistent=False)
        self.register_buffer("axes", None if axes is None else axes.to(device), persistent=False)
        self.magnitude = spectrum.magnitude

    def forward(self, positions: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """`[tokens, channels]` for `[tokens]` or `[axes, tokens]` positions."""
        by_axis = positions[:, None] if positions.ndim == 1 else positions.T
        by_channel = by_axis[:, :1] if positions.ndim == 1 or self.axes is None else by_axis[:, self.axes]
        cos, sin = cos_sin(by_channel, self.turns)
        if self.magnitude != 1:
            cos, sin = cos * self.magnitude, sin * self.magnitude
        return cos.to(dtype), sin.to(dtype)
