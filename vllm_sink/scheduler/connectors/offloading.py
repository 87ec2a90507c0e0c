"""Parks a stream's pin and window in host memory, and loads both when it goes on.

vLLM's connector keeps the host pool and does the copying. Only the choice of blocks is ours.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import TransferJob, TransferJobStatus
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler import (
    OffloadingConnectorScheduler,
    _StoreJobSink,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.state import RequestOffloadState
from vllm.utils.math_utils import cdiv, round_down
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import (
    GPULoadStoreSpec,
    LookupResult,
    OffloadKey,
    StoreTrigger,
    get_offload_block_hash,
)
from vllm.v1.kv_offload.factory import OffloadingSpecFactory
from vllm.v1.request import Request

from vllm_sink.policy import SinkPolicy, rewind_margin, rewound_tokens
from vllm_sink.scheduler.block_manager import SinkManager
from vllm_sink.scheduler.connectors.base import SinkConnector, Tables, blocks_to_resume
from vllm_sink.scheduler.prefix_hit import find_resumable_blocks
from vllm_sink.scheduler.stats import SinkStats

# A KV cache group, and an index in its block table.
Place = tuple[int, int]


class Parking(OffloadingConnectorScheduler):
    def __init__(
        self, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, cache: KVCacheManager
    ) -> None:
        spec = OffloadingSpecFactory.create_spec(build_offloading_config(vllm_config, kv_cache_config))
        super().__init__(spec, vllm_config, kv_cache_config)
        policy = SinkPolicy.of(vllm_config)
        assert policy is not None
        self._margin = rewind_margin(policy.window)
        self._managers, self._pool = cache.coordinator.single_type_managers, cache.block_pool
        assert len(self.config.kv_group_configs) == len(self._managers), "every group is offloaded"
        # vLLM's handlers would store blocks as they are computed, with or without their context.
        self._store_handlers: dict[StoreTrigger, Any] = {}
        self._unsent = _StoreJobSink(self, StoreTrigger.ON_COMPUTE)
        self.counts = SinkStats()

    def _key(self, state: RequestOffloadState, group: int, index: int) -> OffloadKey:
        """This also notes the key's position, which vLLM would find by indexing the whole stream."""
        return state.register_boundary_key(group, (index + 1) * self._managers[group].block_size)

    def _places(self, request: Request, num_tokens: int, margin: int = 0) -> Iterator[Place]:
        for group, manager in enumerate(self._managers):
            yield from ((group, index) for index in blocks_to_resume(manager, request, num_tokens, margin))

    def _device_spec(self, blocks: Sequence[tuple[int, KVCacheBlock]]) -> GPULoadStoreSpec:
        """From pairs of a group and a block, in the order of the groups."""
        groups = [group for group, _ in blocks]
        sizes = [groups.count(group) for group in range(len(self._managers))]
        block_ids = [block.block_id for _, block in blocks]
        return GPULoadStoreSpec(block_ids, group_sizes=sizes, block_indices=[0] * len(sizes))

    # Storing.

    def park(self, request: Request, tables: Tables, num_tokens: int, more_margin: int = 0) -> None:
        """Copy out what the host lacks for a later request to resume at, or shortly before, `num_tokens`."""
        state, alignment = self._req_status[request.request_id], self.config.scheduler_block_size
        end = round_down(state.num_offloadable_tokens(num_tokens), alignment)
        margin = end - round_down(end - self._margin - more_margin, alignment)
        context = state.make_req_context()
        with nullcontext() if self._step_region else self.manager.lock:
            # Keys that the host has are offered too, which marks them as recently used.
            offered: dict[OffloadKey, tuple[int, int, Any]] = {}
            for group, index in self._places(request, end, margin):
                key = self._key(state, group, index)
                block = self._find_exact(tables[group][index], key, group)
                if block or self.manager.lookup(key, context) is not LookupResult.MISS:
                    offered[key] = group, index, block
            if (store := self._unsent.prepare_store(offered, context)) is None or store.keys_to_retry:
                self._unsent.record_allocation_failure()
        if store is None or not store.keys_to_store:
            return
        sources = []
        for key in store.keys_to_store:
            group, index, block = offered[key]
            self._events_tracker.record_store(request, self.config.kv_group_configs[group], index, key)
            sources.append((group, block))
        # The fence makes a step that reuses one of these blocks wait for the copy.
        fenced = [block.block_id for _, block in sources]
        self._unsent.add_job(
            request.request_id,
            store.keys_to_store,
            self._device_spec(sources),
            store.store_spec,
            fenced_block_ids=fenced,
        )
        self.counts.parked_blocks += len(sources)

    def _find_exact(self, own: KVCacheBlock, key: OffloadKey, group: int) -> KVCacheBlock | None:
        """Only blocks that were computed with their full context are in the prefix cache."""
        if own.block_hash is not None and not own.is_null:
            return own
        cached = self._pool.get_cached_block(get_offload_block_hash(key), [group])
        # A block that another request holds may be waiting for this very step to write it.
        return cached[0] if cached and cached[0].ref_cnt == 0 else None

    def _build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        meta = super()._build_connector_meta(scheduler_output)
        for request_id, num_scheduled in scheduler_output.num_scheduled_tokens.items():
            request = self._req_status[request_id].req
            # A template may drop the reply, and a long reply outlasts the prompt's window on the device.
            if 0 < request.num_prompt_tokens - request.num_computed_tokens <= num_scheduled:
                self._park_prompt(request)
        meta.store_jobs, self._unsent.jobs = self._unsent.jobs, {}
        return meta

    def _park_prompt(self, request: Request) -> None:
        # A streaming-input session ends a prompt with every chunk, and is never sent again.
        if not request.resumable:
            tables = [manager.req_to_blocks[request.request_id] for manager in self._managers]
            rewound = rewound_tokens(request.sampling_params.extra_args)
            self.park(request, tables, request.num_prompt_tokens, rewound)

    def _first_live_block_idx(self, state: RequestOffloadState, group: int) -> int:
        """vLLM would search its copy of each table from here for reused blocks. We never read that copy."""
        return len(state.group_states[group].block_ids)

    def reset_cache(self) -> None:
        """vLLM would wait for the workers to report jobs that they never got."""
        for job_id in self._unsent.jobs:
            del self._job_statuses[job_id]
        self._unsent.jobs = {}
        super().reset_cache()

    # Loading.

    def _lookup(
        self, state: RequestOffloadState, max_num_new_tokens: int | None, *, probe: Any
    ) -> int | None:
        """The tokens that a load would add to the device's own hit. None asks vLLM to come back."""
        local, end = state.num_locally_computed_tokens, state.req.get_max_cache_hit_length()
        if state.max_load_tokens is not None:
            end = min(end, local + state.max_load_tokens)
        end, previous = min(end, len(state.req.block_hashes) * self.config.tokens_per_hash), None
        while end > local and end != previous:
            previous = end
            for group in range(len(self._managers)):
                end = self._find_resumable_end(state, group, end, probe)
        if end <= local:
            return 0
        # Such as the choices of one request: the first loads, and the others then hit its blocks.
        return end - local if self._chunks_being_loaded.isdisjoint(self._keys_to_commit(state, end)) else None

    def _find_resumable_end(self, state: RequestOffloadState, group: int, end: int, probe: Any) -> int:
        manager, context = self._managers[group], state.make_req_context()
        size = manager.block_size

        def is_available(index: int) -> bool:
            if index < state.num_locally_computed_tokens // size:
                return True
            key = self._key(state, group, index)
            result = self.manager.lookup(key, context)
            if result is LookupResult.HIT:
                probe.readable_keys.add(key)
            return result is not LookupResult.MISS

        # A full layer needs every block, as if all were pinned.
        pinned, window = end // size, 0
        if isinstance(manager, SinkManager):
            pinned, window = manager.count_pinned_blocks(state.req), cdiv(manager.num_retained_tokens, size)
        alignment = self.config.scheduler_block_size // size
        return size * find_resumable_blocks(is_available, end // size, pinned, window, alignment)[1]

    def _places_to_load(self, state: RequestOffloadState, num_tokens: int) -> list[Place]:
        local = state.num_locally_computed_tokens
        places = self._places(state.req, num_tokens)
        return [
            (group, index) for group, index in places if index * self._managers[group].block_size >= local
        ]

    def _keys_to_commit(self, state: RequestOffloadState, num_tokens: int) -> list[OffloadKey]:
        return [self._key(state, *place) for place in self._places_to_load(state, num_tokens)]

    def _update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_loaded: int) -> None:
        if not num_loaded:
            super()._update_state_after_alloc(request, blocks, num_loaded)
            return
        state, job_id = self._req_status[request.request_id], self._generate_job_id()
        local = state.num_locally_computed_tokens
        places = self._places_to_load(state, local + num_loaded)
        keys = [self._key(state, *place) for place in places]
        targets = [(group, blocks.blocks[group][index]) for group, index in places]
        source = self.manager.prepare_load(keys, state.make_req_context())
        job = TransferJob(request.request_id, source, self._device_spec(targets))
        self._current_batch_load_jobs[job_id] = job
        self._current_batch_write_candidate_block_ids.update(block.block_id for _, block in targets)
        self._job_statuses[job_id] = TransferJobStatus(
            request.request_id, self.config.num_workers, tuple(keys), is_store=False
        )
        self._chunks_being_loaded.update(keys)
        state.transfer_jobs.add(job_id)
        # For vLLM's metrics, which ask where each token of a hit came from.
        state.load_key_ranges = [(local, local + num_loaded, keys[-1])]
        self.counts.resumed_requests += 1
        self.counts.resumed_blocks += len(keys)


class OffloadingConnector(SinkConnector, offloading_connector.OffloadingConnector):
    """It has the name of vLLM's class, because vLLM tells connectors apart by name."""

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        self.connector_scheduler = Parking(self._vllm_config, self._kv_cache_config, kv_cache_manager)
        super().bind_kv_cache_manager(kv_cache_manager)

    def on_blocks_freed(self, request: Request, tables: Tables) -> None:
        self.connector_scheduler.park(
            request, tables, request.num_computed_tokens - request.num_in_flight_tokens
        )

    def add_counts(self, stats: SinkStats) -> None:
        counts, self.connector_scheduler.counts = self.connector_scheduler.counts, SinkStats()
        stats.parked_blocks += counts.parked_blocks
        stats.resumed_requests += counts.resumed_requests
        stats.resumed_blocks += counts.resumed_blocks


_OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading"
# The bookkeeping of jobs and fences that `Parking` joins, and the worker that honours the fences.
RELIES_ON = (
    f"{_OFFLOADING}.scheduler:OffloadingConnectorScheduler",
    f"{_OFFLOADING}.scheduler:_StoreJobSink",
    f"{_OFFLOADING}.state:RequestOffloadState",
    f"{_OFFLOADING}.worker:OffloadingConnectorWorker.handle_preemptions",
)
