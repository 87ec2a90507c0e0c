"""Finds the longest prefix that a request can resume from: its pinned head plus one whole window."""

from collections.abc import Callable


def find_resumable_blocks(
    is_cached: Callable[[int], object],
    max_blocks: int,
    pinned_blocks: int,
    window_blocks: int,
    alignment: int,
) -> tuple[list[int], int]:
    """The indices of the blocks to adopt, and where the hit ends: a multiple of `alignment` blocks."""
    head = _first_missing(is_cached, 0, min(pinned_blocks, max_blocks))
    end = (max_blocks if head == pinned_blocks else head) // alignment * alignment
    while end > head:
        # A missing block rules out every window that holds it, so a cold prompt costs one probe a window.
        start = max(end - window_blocks, head)
        missing = _first_missing(is_cached, start, end)
        if missing == end:
            return [*range(head), *range(start, end)], end
        end = missing // alignment * alignment
    return list(range(end)), end


def _first_missing(is_cached: Callable[[int], object], start: int, end: int) -> int:
    return next((index for index in range(start, end) if not is_cached(index)), end)
