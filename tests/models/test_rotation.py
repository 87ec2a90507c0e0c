"""Rotation arithmetic, against a reference of 50 digits."""

import mpmath
import pytest
import torch

from vllm_sink.kernels.rotation import Rotation, cos_sin, turns_per_token

INV_FREQ = 1 / 500_000 ** (torch.arange(0, 32, 2) / 32)
POSITIONS = [1, 1000, 2**20 + 1, 2**24 + 1, 2**30 - 1, -(2**30)]


def precise_cos_sin(position):
    with mpmath.workdps(50):
        angles = [mpmath.mpf(frequency) * position for frequency in INV_FREQ.tolist()]
        return torch.tensor([[float(f(angle)) for angle in angles] for f in (mpmath.cos, mpmath.sin)])


@pytest.mark.parametrize("position", POSITIONS)
def test_error_does_not_grow_with_position(position):
    computed = torch.stack(cos_sin(torch.tensor(position), turns_per_token(INV_FREQ)))
    assert (computed - precise_cos_sin(position)).abs().max() < 5e-7


def test_float32_angles_would_fail():
    angles = (2**24 + 1) * INV_FREQ
    assert (torch.stack((angles.cos(), angles.sin())) - precise_cos_sin(2**24 + 1)).abs().max() > 0.1


@pytest.mark.parametrize("interleaved", [False, True])
def test_channels_outside_the_rotation_keep_every_bit(interleaved):
    heads = torch.randn(len(POSITIONS), 2, 80, generator=torch.Generator().manual_seed(0))
    turned = Rotation(turns_per_token(INV_FREQ), interleaved).apply(heads, torch.tensor(POSITIONS))
    assert torch.equal(turned[..., 32:], heads[..., 32:])
    assert (turned[..., :32] != heads[..., :32]).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_rounding_of_sink_scores_does_not_grow_with_evictions(dtype):
    """A key is rounded once, and each query is turned back afresh."""
    rotation = Rotation(turns_per_token(INV_FREQ))
    query, key = torch.randn(2, 1, 4096, 32, generator=torch.Generator().manual_seed(0))
    exact = (rotation.apply(query, torch.tensor([127])) * key).sum(-1)

    def error(evictions):
        stored_query = rotation.apply(query, torch.tensor([127 + evictions])).to(dtype).float()
        turned_back = rotation.apply(stored_query, torch.tensor([-evictions]))
        return ((turned_back * key.to(dtype).float()).sum(-1) - exact).std()

    assert max(error(evictions) for evictions in (10**4, 2**24, 2**30)) < 1.1 * error(1)
