"""How many streams, and how long a pin, a KV cache pool holds."""

from dataclasses import dataclass
from typing import Self

from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from vllm_sink.policy import SinkPolicy, rewind_margin
from vllm_sink.scheduler.block_manager import is_pinning

BYTES_PER_ENTRY = 4


def steady_blocks(pinned_tokens: int, window: int, block_size: int) -> int:
    """The most blocks that a decoding stream holds in one KV cache group."""
    return cdiv(pinned_tokens, block_size) + cdiv(window - 1, block_size) + 1


def pin_ceiling(vllm_config: VllmConfig) -> int:
    """The longest pin that a started engine serves."""
    policy = SinkPolicy.of(vllm_config)
    assert policy is not None
    largest_cache = vllm_config.cache_config.kv_cache_size_tokens
    if largest_cache is None:
        return policy.max_sink_tokens
    return min(policy.max_sink_tokens, largest_cache - policy.window)


def granted_pin(vllm_config: VllmConfig, asked: int) -> int:
    return min(asked, pin_ceiling(vllm_config))


def stream_blocks(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, margin: int = 0) -> int:
    """The blocks of a stream at steady state, with `margin` more tokens below each window."""
    return sum(_steady_group_blocks(group, vllm_config, margin) for group in kv_cache_config.kv_cache_groups)


def count_streams(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> int:
    return usable_blocks(kv_cache_config) // stream_blocks(vllm_config, kv_cache_config)


def idle_blocks(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig) -> int:
    """The blocks that stay cached for a chat between two turns."""
    policy = SinkPolicy.of(vllm_config)
    return stream_blocks(vllm_config, kv_cache_config, rewind_margin(policy.window) if policy else 0)


def shared_blocks(vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, num_tokens: int) -> int:
    """Of those, the blocks that streams have in common if so many of their pinned tokens are the same."""
    if not vllm_config.cache_config.enable_prefix_caching:
        return 0
    return sum(
        num_tokens // group.block_size
        for group in kv_cache_config.kv_cache_groups
        if is_pinning(group) or issubclass(group.manager_cls, FullAttentionManager)
    )


def host_table_bytes(vllm_config: VllmConfig) -> int:
    """The host memory that a worker pins for vLLM's tables with an entry for every possible token."""
    model, speculation = vllm_config.model_config, vllm_config.speculative_config
    are_token_ids_on_gpu = (
        speculation is not None and speculation.speculator_config.prefer_dense_token_history
    )
    num_tables = 0 if are_token_ids_on_gpu else 1
    if model.enable_trace_replay:
        num_tables += 1
    return num_tables * BYTES_PER_ENTRY * vllm_config.scheduler_config.max_num_seqs * model.max_model_len


@dataclass(frozen=True)
class Capacity:
    stream_bytes: int
    """At steady state, on the worker that holds most."""
    num_streams: int
    largest_cache: int
    """Pin plus window of one stream that has the pool to itself."""

    @classmethod
    def of(cls, vllm_config: VllmConfig, kv_cache_config: KVCacheConfig, policy: SinkPolicy) -> Self:
        groups = kv_cache_config.kv_cache_groups
        peak = sum(group.max_allocated_blocks_per_request(vllm_config) for group in groups)
        spare = usable_blocks(kv_cache_config) - peak
        pinning = [group for group in groups if is_pinning(group)]
        spare_tokens = spare // len(pinning) * min(group.block_size for group in pinning)
        stream_bytes = stream_blocks(vllm_config, kv_cache_config) * block_bytes(kv_cache_config)
        return cls(stream_bytes, count_streams(vllm_config, kv_cache_config), policy.cache + spare_tokens)

    def describe(self, vllm_config: VllmConfig, policy: SinkPolicy) -> str:
        host_bytes = host_table_bytes(vllm_config)
        return (
            f"KV policy sink: {policy.sink_tokens:,} sink tokens (a request may pin "
            f"{pin_ceiling(vllm_config):,}), window {policy.window:,}, stream limit {policy.stream_limit:,} "
            f"tokens ({host_bytes / 2**20:,.0f} MiB of host memory a worker); {self.stream_bytes:,} KV bytes "
            f"a stream, {self.num_streams:,} streams fit at steady state"
        )


def block_bytes(kv_cache_config: KVCacheConfig) -> int:
    return max(stage.bytes_per_block for stage in kv_cache_config.pipeline_stages)


def usable_blocks(kv_cache_config: KVCacheConfig) -> int:
    """The pool keeps one null block."""
    return kv_cache_config.num_blocks - 1


def _steady_group_blocks(group: KVCacheGroup, vllm_config: VllmConfig, margin: int) -> int:
    """vLLM's own figure, the peak, charges a window for a prefill in flight."""
    peak = group.max_allocated_blocks_per_request(vllm_config)
    if not issubclass(group.manager_cls, SlidingWindowManager):
        return peak
    params = group.manager_config.params
    pinned = params.sink_tokens if is_pinning(group) else 0
    steady = min(peak, steady_blocks(pinned, params.sliding_window, group.block_size))
    return steady + cdiv(margin, group.block_size)


# `host_table_bytes` counts the tables that these allocate.
RELIES_ON = (
    "vllm.v1.worker.gpu.states:RequestState.__init__",
    "vllm.v1.worker.gpu.sample.trace_replay:TraceReplayState.__init__",
)
