"""The KV cache manager: a pinned head, a recycled middle and a window."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock, resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheGroup, ManagerConfig
from vllm.v1.request import Request

from vllm_sink.policy import rewind_margin, rewound_tokens
from vllm_sink.scheduler.block_hashes import PinnedHashes
from vllm_sink.scheduler.prefix_hit import find_resumable_blocks
from vllm_sink.scheduler.retention import RewindMargin


def is_pinning(group: KVCacheGroup) -> bool:
    return getattr(group.manager_config.params, "sink_tokens", None) is not None


def _count_pinned_blocks(config: ManagerConfig, hashes: PinnedHashes, block_size: int) -> int:
    return 0 if config.params.sink_tokens is None else cdiv(hashes.pinned_tokens, block_size)


def _release(counts: Counter[int], blocks: Sequence[KVCacheBlock]) -> None:
    for block in blocks:
        if (count := counts.pop(block.block_id)) > 1:
            counts[block.block_id] = count - 1


@dataclass(slots=True)
class _Stream:
    """A request's blocks are `[0, pinned)`, nulls, then `[first_live, ...)`."""

    request: Request
    margin: RewindMargin
    pinned: int
    first_live: int
    prompt_margin: int
    """Blocks that stay cached below the window at the prompt's end."""
    first_own: int = 0
    """Earlier blocks came from the prefix cache."""
    first_exact: int = 0
    """Earlier blocks outside the head may have been computed without their context."""
    is_loading: bool = False
    """A connector has yet to fill its blocks."""


class SinkManager(SlidingWindowManager):
    """Also serves a model's own local layers, without a pin, so that they follow jumps and keep replies."""

    @dataclass(frozen=True, slots=True)
    class Params(SlidingWindowManager.Params):
        sink_tokens: int | None = None
        """The server's pin; None for local layers."""

    @classmethod
    def sliding_window_reach(cls, config: ManagerConfig) -> int:
        # Zero would mean full attention.
        return max(super().sliding_window_reach(config), 1)

    @classmethod
    def max_admission_blocks(
        cls, config: ManagerConfig, block_size: int, max_in_flight_tokens: int, max_model_len: int
    ) -> int:
        window_blocks = super().max_admission_blocks(config, block_size, max_in_flight_tokens, max_model_len)
        return window_blocks + cdiv(config.params.sink_tokens or 0, block_size)

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: PinnedHashes,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: BlockPool,
        block_size: int,
        manager_config: ManagerConfig,
        alignment_tokens: int,
        dcp_world_size: int = 1,
        num_request_tokens: int | None = None,
    ) -> tuple[tuple[list[KVCacheBlock], ...], int]:
        hashes = resolve_block_hashes(block_hashes, block_pool.hash_block_size, block_size)

        def cached(index: int) -> list[KVCacheBlock] | None:
            return block_pool.get_cached_block(hashes[index], kv_cache_group_ids)

        indices, end = find_resumable_blocks(
            cached,
            max_blocks=min(max_length // block_size, len(hashes)),
            pinned_blocks=_count_pinned_blocks(manager_config, block_hashes, block_size),
            window_blocks=cdiv(cls.sliding_window_reach(manager_config), block_size),
            alignment=max(alignment_tokens // block_size, 1),
        )
        hits = tuple([block_pool.null_block] * end for _ in kv_cache_group_ids)
        for index in indices:
            for blocks, block in zip(hits, cached(index) or (), strict=True):
                blocks[index] = block
        return hits, end * block_size

    def __init__(self, kv_cache_group: KVCacheGroup, **kwargs: Any) -> None:
        super().__init__(kv_cache_group, **kwargs)
        params = self.manager_config.params
        self._streams: dict[str, _Stream] = {}
        self._margin_blocks = cdiv(rewind_margin(params.sliding_window), self.block_size)
        default_pinned = cdiv(params.sink_tokens or 0, self.block_size)
        self._max_window_blocks = self.max_admission_blocks_per_request - default_pinned

        self.pin_counts: Counter[int] = Counter()
        """How many streams pin each block."""
        self.hold_counts: Counter[int] = Counter()
        """How many hold each. Beside a connector, the pool's own counts include streams that have ended."""
        self.num_absent_blocks = 0
        """Blocks that the live streams would hold under full attention, and do not."""
        self.num_evicting_streams = 0

    def count_pinned_blocks(self, request: Request) -> int:
        return _count_pinned_blocks(self.manager_config, request.block_hashes, self.block_size)

    def open_stream(self, request: Request) -> None:
        """Called before each admission, because vLLM passes most methods only the request's id."""
        pinned = self.count_pinned_blocks(request)
        margin = RewindMargin(self.block_pool, self._margin_blocks)
        rewound = cdiv(rewound_tokens(request.sampling_params.extra_args), self.block_size)
        self._streams[request.request_id] = _Stream(
            request, margin, pinned, pinned, self._margin_blocks + rewound
        )

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[KVCacheBlock],
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        num_tokens_main_model: int,
        apply_admission_cap: bool = False,
        prefill_end: int = 0,
    ) -> int:
        blocks = new_computed_blocks or self.req_to_blocks.get(request_id, ())
        num_missing = -(-num_tokens // self.block_size) - len(blocks)
        is_load = total_computed_tokens > num_local_computed_tokens
        if not (new_computed_blocks or apply_admission_cap or is_load):
            return num_missing if num_missing > 0 else 0
        stream = self._streams[request_id]
        live = self._live(blocks, stream.pinned, total_computed_tokens)
        if is_load:
            num_missing -= max(
                self.first_reachable(total_computed_tokens) - max(len(blocks), stream.pinned), 0
            )
        if apply_admission_cap:
            num_missing = min(num_missing, stream.pinned + self._max_window_blocks - len(live))
        return max(num_missing, 0) + self._get_num_evictable_blocks(live)

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Sequence[KVCacheBlock],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        """Unlike the stock method, keeps the head of a hit."""
        stream = self._streams[request_id]
        num_computed = num_local_computed_tokens + num_external_computed_tokens
        live = self._live(new_computed_blocks, stream.pinned, num_computed)
        self.hold_counts.update(block.block_id for block in live)
        self.block_pool.touch(live)
        self.pin_counts.update(block.block_id for block in live[: stream.pinned])
        blocks = self.req_to_blocks[request_id]
        blocks.extend(new_computed_blocks)
        self.num_cached_block[request_id] = stream.first_own = len(new_computed_blocks)
        self._advance(stream, self.first_reachable(num_computed))
        if num_external_computed_tokens:
            # The load leads past some of the hit's window.
            passed = slice(stream.pinned, stream.first_live)
            blocks[passed] = [self._null_block] * len(blocks[passed])

    def allocate_external_computed_blocks(
        self,
        request_id: str,
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
        record_for_zeroing: bool = True,
        num_tokens_main_model: int = 0,
    ) -> None:
        """Room for a connector to load the rest of the head, and the window."""
        stream, blocks = self._streams[request_id], self.req_to_blocks[request_id]
        num_computed = num_local_computed_tokens + num_external_computed_tokens
        head_end, num_recorded = min(stream.pinned * self.block_size, num_computed), len(self.new_block_ids)
        self.allocate_new_blocks(request_id, head_end, head_end)
        if stream.first_live > stream.pinned:
            blocks.extend([self._null_block] * (stream.first_live - len(blocks)))
        self.allocate_new_blocks(request_id, num_computed, num_computed)
        if not record_for_zeroing:
            del self.new_block_ids[num_recorded:]
        stream.is_loading = True

    def is_loading(self, request: Request) -> bool:
        return self._streams[request.request_id].is_loading

    def finish_load(self, request: Request) -> None:
        stream = self._streams[request.request_id]
        stream.is_loading = False
        if self.enable_caching and stream.first_live > stream.pinned:
            # vLLM caches the window next, and would walk every null on the way there.
            self.cache_blocks(request, stream.pinned * self.block_size)
            stream.first_exact = stream.first_live

    def holds_exact_window(self, request: Request, num_tokens: int) -> bool:
        """Whether another engine could go on from this request's blocks after `num_tokens`."""
        stream = self._streams[request.request_id]
        first_needed = max(stream.pinned, self.first_reachable(num_tokens))
        return max(stream.first_live, stream.first_exact) <= first_needed

    def allocate_new_blocks(
        self, request_id: str, num_tokens: int, num_tokens_main_model: int
    ) -> list[KVCacheBlock]:
        num_blocks = len(self.req_to_blocks[request_id])
        if num_tokens <= num_blocks * self.block_size:
            return []
        new_blocks = super().allocate_new_blocks(request_id, num_tokens, num_tokens_main_model)
        self.hold_counts.update(block.block_id for block in new_blocks)
        if (num_unpinned := self._streams[request_id].pinned - num_blocks) > 0:
            self.pin_counts.update(block.block_id for block in new_blocks[:num_unpinned])
        return new_blocks

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int | None = None
    ) -> None:
        # A request that is being admitted, or is aborted while it waits, has no blocks.
        if not self.req_to_blocks.get(request_id):
            return
        stream = self._streams[request_id]
        if (processed_computed_tokens - self.num_retained_tokens) // self.block_size > stream.first_live:
            # A decoder that takes a finished prompt over computes its last token again.
            num_passed = processed_computed_tokens - stream.request.is_finished()
            self._recycle(stream, self.first_reachable(num_passed))

    def jump(self, request_id: str, target_token: int, first_exact_output: int) -> None:
        """Count all before `target_token` as computed. Outputs are exact from `first_exact_output` on."""
        stream, target = self._streams[request_id], target_token // self.block_size
        blocks = self.req_to_blocks[request_id]
        self._recycle(stream, min(len(blocks), target))
        blocks.extend([self._null_block] * (target - len(blocks)))
        self._advance(stream, target)
        # An exact output needs a window of exact keys in every layer.
        first_exact_token = first_exact_output - (self.manager_config.params.sliding_window - 1)
        stream.first_exact = max(target, cdiv(first_exact_token, self.block_size))

    def cache_blocks(
        self,
        request: Request,
        num_tokens: int,
        retention_interval: int | None = None,
        *,
        replay_boundaries: Sequence[int] = (),
    ) -> None:
        request_id = request.request_id
        start = self.num_cached_block.get(request_id, 0)
        if num_tokens // self.block_size <= start:
            return
        num_hashed_tokens = len(request.block_hashes) * self.block_pool.hash_block_size
        end = min(num_tokens, num_hashed_tokens) // self.block_size
        stream = self._streams[request_id]
        self.block_pool.cache_full_blocks(
            request=request,
            blocks=self.req_to_blocks[request_id],
            num_cached_blocks=max(start, stream.first_exact),
            num_full_blocks=end,
            block_size=self.block_size,
            kv_cache_group_id=self.kv_cache_group_id,
        )
        self.num_cached_block[request_id] = max(start, end)

    def cache_blocks_on_free(self, request: Request) -> None:
        blocks = self.req_to_blocks.get(request.request_id)
        if not (blocks and self.enable_caching) or self.is_loading(request):
            return
        # With async scheduling or drafts, the last tokens were settled after their blocks were allocated.
        self.cache_blocks(request, request.num_computed_tokens - request.num_in_flight_tokens)
        # A priority preemption cancels a chunk after its blocks were hashed.
        unwritten = blocks[request.num_computed_tokens // self.block_size :]
        self.block_pool.evict_blocks({block.block_id for block in unwritten if block.block_hash is not None})

    def pop_blocks_for_free(self, request_id: str) -> list[KVCacheBlock]:
        """Unlike the stock method, does not walk the nulls."""
        blocks = self.req_to_blocks.pop(request_id, [])
        self.num_cached_block.pop(request_id, None)
        if (stream := self._streams.pop(request_id, None)) is None:
            return []
        head = blocks[: stream.pinned]
        _release(self.pin_counts, head)
        self.num_absent_blocks -= stream.first_live - stream.pinned
        self.num_evicting_streams -= stream.first_live > stream.pinned
        live = head + blocks[stream.first_live :]
        _release(self.hold_counts, live)
        return live

    def first_reachable(self, num_computed_tokens: int) -> int:
        return self.get_num_skipped_tokens(num_computed_tokens) // self.block_size

    def _live(self, blocks: Sequence[KVCacheBlock], pinned: int, num_computed: int) -> list[KVCacheBlock]:
        return [*blocks[:pinned], *blocks[max(pinned, self.first_reachable(num_computed)) :]]

    def _advance(self, stream: _Stream, first_live: int) -> None:
        if first_live > stream.first_live:
            self.num_evicting_streams += stream.first_live == stream.pinned
            self.num_absent_blocks += first_live - stream.first_live
            stream.first_live = first_live

    def _recycle(self, stream: _Stream, end: int) -> None:
        blocks = self.req_to_blocks[stream.request.request_id]
        freed, passing = blocks[stream.first_live : end], []
        for index, block in enumerate(freed, stream.first_live):
            blocks[index] = self._null_block
            if block.block_hash is not None and not self._is_worth_keeping(stream, index):
                passing.append(block)
        _release(self.hold_counts, freed)
        self.block_pool.free_blocks(freed)
        stream.margin.extend(passing)
        self._advance(stream, end)

    def _is_worth_keeping(self, stream: _Stream, index: int) -> bool:
        """Whether other requests are likely to resume from a window that holds this block."""
        request, window_blocks = stream.request, -(-self.num_retained_tokens // self.block_size)
        if index < stream.first_own or index < stream.pinned + window_blocks:
            return True
        # A streaming-input session moves its prompt's end with every chunk, and is never sent again.
        below_prompt_end = request.num_prompt_tokens // self.block_size - index
        if not request.resumable and 0 < below_prompt_end <= window_blocks + stream.prompt_margin + 1:
            return True
        if 0 < request.shared_prefix_boundary // self.block_size - index <= window_blocks:
            return True
        # vLLM's --prefix-cache-retention-interval: 0 keeps no more, None all, N a window every N tokens.
        if not self.retention_interval:
            return self.retention_interval is None
        return (-index - 1) % (self.retention_interval // self.block_size) < window_blocks


# They decide when the methods above are called, and which blocks are hashed.
RELIES_ON = (
    "vllm.v1.core.kv_cache_manager:KVCacheManager.allocate_slots",
    "vllm.v1.core.block_pool:BlockPool.cache_full_blocks",
)
