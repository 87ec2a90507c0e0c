"""vLLM's scheduler with per-request pins, the horizon's jump and the policy's counters."""

import math
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.request import Request, RequestStatus, StreamingUpdate

from vllm_sink.policy import PIN_ARG, SALTED_ARG, SinkPolicy
from vllm_sink.scheduler.block_hashes import PinnedHashes
from vllm_sink.scheduler.block_manager import SinkManager, is_pinning
from vllm_sink.scheduler.capacity import Capacity, block_bytes, granted_pin
from vllm_sink.scheduler.evictions import EvictionCounter
from vllm_sink.scheduler.groups import check_kv_cache_groups
from vllm_sink.scheduler.horizon import Horizon, Jump
from vllm_sink.scheduler.stats import SinkStats, attach

# Under vLLM's logger, to take its handlers and level.
logger = init_logger("vllm.sink")

# A stalled request may also come to fit by sharing blocks that others compute meanwhile.
STALL_RETRY_STEPS = 256
# Counting every running stream's evictions in every step would slow scheduling down.
EVICTION_COUNT_STEPS = 16


@dataclass(frozen=True)
class _Stall:
    """A waiting request that did not fit. Looking it up again is pointless until more blocks are free."""

    request: Request
    free_blocks: int
    retry_step: int


class SinkScheduler(Scheduler):
    dynamic_sd_lookup: list[int] | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        policy = SinkPolicy.of(self.vllm_config)
        assert policy is not None
        self.sink_policy = policy
        groups = self.kv_cache_config.kv_cache_groups
        check_kv_cache_groups(groups, policy)
        managers = self.kv_cache_manager.coordinator.single_type_managers
        self._windowed = [manager for manager in managers if isinstance(manager, SinkManager)]
        self._pinning = [manager for manager in managers if is_pinning(groups[manager.kv_cache_group_id])]
        self._pool = self.kv_cache_manager.block_pool
        self._announce_capacity()
        if self.num_spec_tokens:
            self._stop_padding_prompts()

        alignment = math.lcm(self.block_size, self.prefill_chunk_alignment)
        # Auxiliary outputs, such as routed experts, are asked of every token.
        self._horizon = None if self.aux_output_connector else Horizon.of(groups, policy, alignment)
        self._run_up = self._horizon.run_up if self._horizon else math.inf
        self._departing: dict[Request, Jump] = {}
        self._unknown_to_worker: set[Request] = set()
        self._last_looked_up: Request | None = None
        self._stall: _Stall | None = None
        self._stats = SinkStats()
        block_sizes = [manager.block_size for manager in self._pinning]
        self._evictions = EvictionCounter(policy, self.hash_block_size, block_sizes)

    def _announce_capacity(self) -> None:
        capacity = Capacity.of(self.vllm_config, self.kv_cache_config, self.sink_policy)
        # vLLM sends both to the front ends, which derive the pin ceiling from the first.
        self.cache_config.kv_cache_size_tokens = capacity.largest_cache
        self.cache_config.kv_cache_max_concurrency = float(capacity.num_streams)
        self._block_bytes = block_bytes(self.kv_cache_config)
        logger.info("%s", capacity.describe(self.vllm_config, self.sink_policy))

    def _stop_padding_prompts(self) -> None:
        """vLLM pads a prompt that has one token left to compute with empty drafts, to keep a batch uniform.

        The worker then returns prompt logprobs for those positions too, with the tokens that an earlier
        request left in its table. vLLM does not pad if the number of drafts is looked up by batch size.
        """
        if self.dynamic_sd_lookup is None:
            self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.scheduler_config.max_num_seqs + 1)

    def add_request(self, request: Request) -> None:
        if request.request_id not in self.requests:
            asked = self.sink_policy.pinned_tokens(request.sampling_params.extra_args)
            pin = granted_pin(self.vllm_config, asked)
            PinnedHashes.attach(request, pin, self.sink_policy, self.hash_block_size)
            self._tell_worker(request)
        super().add_request(request)

    def _update_request_as_session(self, session: Request, update: StreamingUpdate) -> bool:
        """An update replaces the sampling parameters, but the first chunk fixed the pin."""
        is_updated = super()._update_request_as_session(session, update)
        self._tell_worker(session)
        return is_updated

    def _tell_worker(self, request: Request) -> None:
        params, pin = request.sampling_params, request.block_hashes.pinned_tokens
        if self.sink_policy.pinned_tokens(params.extra_args) != pin:
            params.extra_args = {**(params.extra_args or {}), PIN_ARG: pin}
        if request.cache_salt:
            params.extra_args = {**(params.extra_args or {}), SALTED_ARG: True}

    def _get_local_prefix_cache_hit(self, request: Request, *args: Any) -> Any:
        self._open_streams(request)
        self._last_looked_up = request
        return super()._get_local_prefix_cache_hit(request, *args)

    def _open_streams(self, request: Request) -> None:
        for manager in self._windowed:
            manager.open_stream(request)

    def _next_waiting_queue(self, take_async_kv: bool) -> Any:
        # A request that is about to jump took only a sliver of this step's tokens and blocks. Admitting more
        # behind it would overbook the pool, and its siblings (n > 1) would repeat its work.
        if self._departing or (self._stall is not None and self._is_still_stalled(self._stall)):
            return ()
        return super()._next_waiting_queue(take_async_kv)

    def _is_still_stalled(self, stall: _Stall) -> bool:
        return bool(
            self._pool.get_num_free_blocks() <= stall.free_blocks
            and self.current_step < stall.retry_step
            and self.running
            and self.waiting
            and self.waiting.peek_request() is stall.request
        )

    def _plan_encoder_inputs(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int, *args: Any, **kwargs: Any
    ) -> Any:
        """vLLM plans them before it clips a chunk, and would encode items that a jump then skips."""
        if self._horizon and (jump := self._horizon.plan(request, num_computed_tokens)):
            num_new_tokens = min(num_new_tokens, jump.departure - num_computed_tokens)
        return super()._plan_encoder_inputs(request, num_computed_tokens, num_new_tokens, *args, **kwargs)

    def _clip_prefill_chunk_end(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        remaining = request.num_tokens - num_computed_tokens
        if remaining <= num_new_tokens and remaining <= self._run_up:
            return num_new_tokens
        if self._horizon and (jump := self._horizon.plan(request, num_computed_tokens)):
            self._departing[request] = jump
            num_new_tokens = min(num_new_tokens, jump.departure - num_computed_tokens)
        return super()._clip_prefill_chunk_end(request, num_computed_tokens, num_new_tokens)

    def _make_cached_request_data(
        self, running_reqs: list[Request], *args: Any, **kwargs: Any
    ) -> CachedRequestData:
        if self._unknown_to_worker:
            running_reqs = [request for request in running_reqs if request not in self._unknown_to_worker]
        return super()._make_cached_request_data(running_reqs, *args, **kwargs)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if self._unknown_to_worker:
            self._resend_jumped_requests(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            # A streaming session may hold drafts for its previous turn. They would pad this one's last chunk.
            self.requests[new.req_id].spec_token_ids = []
        if self._inflight_prefills or scheduler_output.scheduled_new_reqs:
            self._count_prefill(scheduler_output)
        if self.collect_stats:
            self._count_evictions(scheduler_output)
        super()._update_after_schedule(scheduler_output)
        if self._departing:
            self._jump_requests()
        if self._last_looked_up is not None:
            self._note_stall(self._last_looked_up)

    def _jump_requests(self) -> None:
        assert self._horizon is not None
        for request, jump in self._departing.items():
            if request.status == RequestStatus.RUNNING and request.num_computed_tokens >= jump.departure:
                for manager in self._windowed:
                    manager.jump(request.request_id, jump.target, jump.target + self._horizon.reach)
                self._stats.skipped_prompt_tokens += jump.target - request.num_computed_tokens
                request.num_computed_tokens = jump.target
                self._unknown_to_worker.add(request)
        self._departing.clear()

    def _resend_jumped_requests(self, scheduler_output: SchedulerOutput) -> None:
        """The worker takes a position from the scheduler only when a request is added, or added again."""
        for request in list(self._unknown_to_worker):
            if request.request_id in scheduler_output.num_scheduled_tokens:
                self._unknown_to_worker.remove(request)
                block_ids = self.kv_cache_manager.get_block_ids(request.request_id)
                scheduler_output.scheduled_new_reqs.append(
                    NewRequestData.from_request(
                        request, block_ids, request.prefill_token_ids, uses_mrope=self.model_uses_mrope
                    )
                )

    def _note_stall(self, request: Request) -> None:
        self._last_looked_up = None
        if not self.prefill_kv_stopped or request.status == RequestStatus.RUNNING:
            self._stall = None
            return
        free_blocks = self._pool.get_num_free_blocks()
        if self._stall is not None and self._stall.request is request:
            free_blocks = max(free_blocks, self._stall.free_blocks)
        self._stall = _Stall(request, free_blocks, self.current_step + STALL_RETRY_STEPS)

    def _free_request_blocks(self, request: Request) -> None:
        self._unknown_to_worker.discard(request)
        if self._stall is not None and self._stall.request is request:
            self._stall = None
        self._evictions.count(request, self._stats)
        if request.is_finished() and self.collect_stats:
            self._stats.finished_stream_lengths.append(request.num_tokens)
            self._stats.finished_pin_sizes.append(min(request.block_hashes.pinned_tokens, request.num_tokens))
        super()._free_request_blocks(request)

    def _count_prefill(self, scheduler_output: SchedulerOutput) -> None:
        request_ids = {request.request_id for request in self._inflight_prefills}
        request_ids.update(request.req_id for request in scheduler_output.scheduled_new_reqs)
        scheduled = scheduler_output.num_scheduled_tokens
        self._stats.computed_prompt_tokens += sum(scheduled.get(request_id, 0) for request_id in request_ids)

    def _count_evictions(self, scheduler_output: SchedulerOutput) -> None:
        for new in scheduler_output.scheduled_new_reqs:
            self._evictions.admit(self.requests[new.req_id])
        if self.current_step % EVICTION_COUNT_STEPS == 0:
            for request in self.running:
                self._evictions.count(request, self._stats)

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None:
            attach(stats, self.take_sink_stats())
        return stats

    def take_sink_stats(self) -> SinkStats:
        stats, self._stats = self._stats, SinkStats()
        # Every pinning group evicts the same tokens.
        stats.evicting_streams = self._pinning[0].num_evicting_streams
        stats.free_blocks = self._pool.get_num_free_blocks()
        for manager in self._pinning:
            stats.pinned_blocks += len(manager.pin_counts)
            stats.window_blocks += len(manager.hold_counts) - len(manager.pin_counts)
            stats.saved_bytes += manager.num_absent_blocks * self._block_bytes
        return stats


class AsyncSinkScheduler(SinkScheduler, AsyncScheduler):
    pass


# When these call the methods above and pad a prompt, and what a new request's data holds.
RELIES_ON = (
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    "vllm.v1.core.sched.output:NewRequestData.from_request",
    "vllm.v1.request:Request.get_max_cache_hit_length",
)
