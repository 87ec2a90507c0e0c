"""The policy's scheduler for an engine that has a KV connector."""

from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_sink.scheduler.scheduler import SinkScheduler, logger
from vllm_sink.scheduler.stats import SinkStats


class ConnectedScheduler(SinkScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert not self.kv_cache_config.has_mamba_layers, "start-up refuses recurrent layers"
        # A jump frees blocks that a step in flight still writes. Such a load would not wait for that step.
        self.defer_async_loads = self.defer_block_free and self.connector.has_unordered_loads
        self._is_dropping_cache = False

    def _build_kv_connector_meta(self, connector: Any, scheduler_output: SchedulerOutput) -> Any:
        # The connector must see every block that this step writes.
        self._resend_jumped_requests(scheduler_output)
        return super()._build_kv_connector_meta(connector, scheduler_output)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        if refusal := self.connector.find_refusal(request):
            logger.warning("Refusing request %s. %s", request.request_id, refusal)
            # vLLM's one way to end a waiting request with a message.
            self.grammar_compile_error_reqs[request.request_id] = RequestError("validation_error", refusal)
            return False
        has_failed = request.request_id in self.failed_recving_kv_req_ids
        is_ready = super()._handle_blocked_waiting_request(request)
        if has_failed and is_ready:
            # It needs more blocks now than it reserved, so it must not stand before requests that hold some.
            self._unreserve_parked(request)
            return False
        return is_ready

    def _update_waiting_for_remote_kv(self, request: Request) -> None:
        if request.request_id in self.failed_recving_kv_req_ids:
            # vLLM would resume at the first bad block, where the window before it is missing.
            request.num_computed_tokens = 0
            super()._update_waiting_for_remote_kv(request)
            self._open_streams(request)
        else:
            for manager in self._windowed:
                manager.finish_load(request)
            super()._update_waiting_for_remote_kv(request)

    def _free_request_blocks(self, request: Request) -> None:
        managers = self.kv_cache_manager.coordinator.single_type_managers
        tables = [manager.req_to_blocks.get(request.request_id, ()) for manager in managers]
        has_run = any(tables) and not self._pinning[0].is_loading(request)
        super()._free_request_blocks(request)
        if has_run and not self._is_dropping_cache:
            self.connector.on_blocks_freed(request, tables)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        """The requests that this preempts are meant to be computed again, as after a change of weights."""
        self._is_dropping_cache = True
        try:
            return super().reset_prefix_cache(*args, **kwargs)
        finally:
            self._is_dropping_cache = False

    def take_sink_stats(self) -> SinkStats:
        stats = super().take_sink_stats()
        self.connector.add_counts(stats)
        return stats


class AsyncConnectedScheduler(ConnectedScheduler, AsyncScheduler):
    pass


# They end refused requests, recycle a finished request's blocks, and start the loads that were deferred.
RELIES_ON = (
    "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    "vllm.v1.core.sched.scheduler:Scheduler._connector_finished",
    "vllm.v1.core.sched.scheduler:Scheduler._drain_deferred_loads",
)
