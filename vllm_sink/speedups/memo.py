"""A bounded memory of long computations on token streams."""

import contextlib
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

T = TypeVar("T")

# What a key and its bookkeeping weigh, in items.
_ENTRY_WEIGHT = 64


class Memo(Generic[T]):
    """Tuples by key, up to `capacity` items in all; the least recently used go first. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[Hashable, tuple[T, ...]] = LRUCache(
            capacity, getsizeof=lambda items: len(items) + _ENTRY_WEIGHT
        )
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> tuple[T, ...] | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Hashable, items: tuple[T, ...]) -> None:
        # The cache refuses a value that is larger than all of it.
        with self._lock, contextlib.suppress(ValueError):
            self._entries[key] = items
