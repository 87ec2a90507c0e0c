"""Finds the rotation that explains what a layer received at each position."""

from collections.abc import Iterable

import torch

from vllm_sink.kernels.rotation import Rotation

NO_ROTATION = Rotation(torch.zeros(0, dtype=torch.int64))


def candidate_rotations(spectra: Iterable[torch.Tensor]) -> list[Rotation]:
    """The model's sets of frequencies, in both pairings and at both ends of a head, and no rotation."""
    pairs = [_turns_of_pairs(turns.cpu()) for turns in spectra]
    layouts = [(interleaved, at_end) for at_end in (False, True) for interleaved in (False, True)]
    return [Rotation(turns, *layout) for turns in pairs for layout in layouts] + [NO_ROTATION]


def _turns_of_pairs(turns: torch.Tensor) -> torch.Tensor:
    """Most Transformers modules list each frequency twice, once for each channel of its pair."""
    half = len(turns) // 2
    for first, second in ((turns[:half], turns[half:]), (turns[::2], turns[1::2])):
        if torch.equal(first, second):
            return first.contiguous()
    return turns


def best_fit(
    candidates: list[Rotation], inputs: list[torch.Tensor], positions: torch.Tensor
) -> tuple[Rotation, float]:
    """The closest candidate and its largest relative error. Values must not turn at all."""

    def error(rotation: Rotation) -> float:
        rotations = rotation, rotation, NO_ROTATION
        return max(_misfit(turn, heads, positions) for turn, heads in zip(rotations, inputs, strict=False))

    head_size = inputs[0].shape[-1]
    fits = [(rotation, error(rotation)) for rotation in candidates if 2 * len(rotation.turns) <= head_size]
    return min(fits, key=lambda fit: fit[1])


def _misfit(rotation: Rotation, heads: torch.Tensor, positions: torch.Tensor) -> float:
    unturned = heads[0]
    errors = (rotation.apply(unturned.expand_as(heads), positions) - heads).flatten(1).norm(dim=1)
    return (errors.max() / unturned.norm().clamp(min=1e-30)).nan_to_num(torch.inf).item()
