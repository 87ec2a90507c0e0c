"""Which recycled blocks stay in the prefix cache.

Every exact block is hashed as it fills, because a stream may finish or be preempted anywhere. Once it lies a
rewind margin below the window it is forgotten again and reused first, so that one long stream cannot flush
everyone's prefixes. The head and the window at the prompt's end are spared.
"""

from collections import deque

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock


class RewindMargin:
    """The blocks that one stream recycled last. They are free, and cached until the pool needs them."""

    def __init__(self, pool: BlockPool, num_blocks: int) -> None:
        self._pool = pool
        self._num_blocks = num_blocks
        self._entries: deque[tuple[KVCacheBlock, bytes | None]] = deque()

    def extend(self, freed: list[KVCacheBlock]) -> None:
        entries = self._entries
        for block in freed:
            entries.append((block, block.block_hash))
        expired = []
        while len(entries) > self._num_blocks:
            block, block_hash = entries.popleft()
            # Another request may have hit the block, or the pool may have reused it.
            if block_hash is not None and block.block_hash is block_hash and block.ref_cnt == 0:
                self._pool.free_block_queue.remove(block)
                self._pool._maybe_evict_cached_block(block)
                expired.append(block)
        if expired:
            self._pool.free_block_queue.prepend_n(expired)


# The margin takes blocks out of the pool's free queue, as these do.
RELIES_ON = (
    "vllm.v1.core.block_pool:BlockPool.free_blocks",
    "vllm.v1.core.block_pool:BlockPool._maybe_evict_cached_block",
)
