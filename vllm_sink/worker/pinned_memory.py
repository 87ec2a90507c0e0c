"""Pins vLLM's largest host tables at their own size. PyTorch would round each up to a power of two."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

ROUNDING_LIMIT = "pinned_max_round_threshold_mb"
NO_LIMIT_MIB = 2**40


@contextmanager
def pinning_exact_sizes() -> Iterator[None]:
    """Rounding helps PyTorch to reuse buffers, but these tables live as long as the worker."""
    given = torch._C._accelerator_getAllocatorSettings()
    # PyTorch resets most options that a call leaves out, but keeps this one.
    _set_options(given, f"{ROUNDING_LIMIT}:1")
    try:
        yield
    finally:
        _set_options(f"{ROUNDING_LIMIT}:{NO_LIMIT_MIB}", given)
        _set_options(given)


def _set_options(*options: str) -> None:
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, (text.strip(" ,") for text in options))))
