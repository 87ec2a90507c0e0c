"""What both connectors share: the blocks that a stream resumes from, and the scheduler's hooks."""

from collections.abc import Sequence

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager
from vllm.v1.request import Request

from vllm_sink.scheduler.block_manager import SinkManager
from vllm_sink.scheduler.stats import SinkStats

# A request's blocks in each KV cache group.
Tables = Sequence[Sequence[KVCacheBlock]]


def blocks_to_resume(
    manager: SingleTypeKVCacheManager, request: Request, num_tokens: int, margin: int = 0
) -> list[int]:
    """The indices of the blocks needed to go on after `num_tokens`, or up to `margin` tokens earlier."""
    end = cdiv(num_tokens, manager.block_size)
    if not isinstance(manager, SinkManager):
        return list(range(end))
    head = min(manager.count_pinned_blocks(request), end)
    return [*range(head), *range(max(head, manager.first_reachable(num_tokens - margin)), end)]


class SinkConnector:
    """What `ConnectedScheduler` asks of a connector, beyond what vLLM asks."""

    def find_refusal(self, request: Request) -> str | None:
        """Why a waiting request cannot be served, for its client."""
        return None

    def on_blocks_freed(self, request: Request, tables: Tables) -> None:
        """The request has finished or was preempted. Nothing has reused its blocks yet."""

    def add_counts(self, stats: SinkStats) -> None:
        """Add what has happened since the last call."""
