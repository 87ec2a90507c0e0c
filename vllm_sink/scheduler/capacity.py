"""How many streams, and how long a pin, a KV cache pool holds."""

from dataclasses import dataclass
from typing import Self

from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup

from vllm_sink.policy import SinkPolicy
from vllm_sink.scheduler.block_manager import SinkManager, is_pinning

BYTES_PER_TOKEN_ID = 4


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
        # The pool keeps one null block.
        usable = kv_cache_config.num_blocks - 1
        steady = sum(_steady_group_blocks(group, vllm_config) for group in groups)
        spare = usable - sum(group.max_allocated_blocks_per_request(vllm_config) for group in groups)
        pinning = [group for group in groups if is_pinning(group)]
        spare_tokens = spare // len(pinning) * min(group.block_size for group in pinning)
        return cls(steady * block_bytes(kv_cache_config), usable // steady, policy.cache + spare_tokens)

    def describe(self, vllm_config: VllmConfig, policy: SinkPolicy) -> str:
        host_bytes = BYTES_PER_TOKEN_ID * vllm_config.scheduler_config.max_num_seqs * policy.stream_limit
        return (
            f"KV policy sink: {policy.sink_tokens:,} sink tokens (a request may pin "
            f"{pin_ceiling(vllm_config):,}), window {policy.window:,}, stream limit {policy.stream_limit:,} "
            f"tokens ({host_bytes / 2**20:,.0f} MiB of host memory a worker); {self.stream_bytes:,} KV bytes "
            f"a stream, {self.num_streams:,} streams fit at steady state"
        )


def block_bytes(kv_cache_config: KVCacheConfig) -> int:
    return max(stage.bytes_per_block for stage in kv_cache_config.pipeline_stages)


def _steady_group_blocks(group: KVCacheGroup, vllm_config: VllmConfig) -> int:
    peak = group.max_allocated_blocks_per_request(vllm_config)
    if not issubclass(group.manager_cls, SinkManager):
        return peak
    params = group.manager_config.params
    return min(peak, steady_blocks(params.sink_tokens or 0, params.sliding_window, group.block_size))
