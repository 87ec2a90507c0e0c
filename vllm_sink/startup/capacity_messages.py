"""Words the start-up memory check for the policy, and leaves the capacity line to the scheduler."""

from typing import Any

from vllm.v1.core.kv_cache_planning import _max_memory_usage_bytes_from_groups

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import PolicyError, SinkPolicy


def _skip_capacity_line(original: Original, vllm_config: Any, kv_cache_config: Any) -> None:
    if SinkPolicy.of(vllm_config) is None:
        original(vllm_config, kv_cache_config)


def _check_memory(
    original: Original, builder: Any, vllm_config: Any, groups: Any, available: int, *args: Any
) -> None:
    if (policy := SinkPolicy.of(vllm_config)) is not None:
        needed = _max_memory_usage_bytes_from_groups(builder, vllm_config, groups)
        _check_one_stream_fits(vllm_config, policy, needed, available)
    original(builder, vllm_config, groups, available, *args)


def _check_one_stream_fits(vllm_config: Any, policy: SinkPolicy, needed: int, available: int) -> None:
    if needed > available:
        full_layers = ", name fewer --kv-full-layers" if policy.full_layers else ""
        raise PolicyError(
            f"One stream needs {needed / 2**20:,.2f} MiB of KV cache for {policy.sink_tokens:,} sink tokens, "
            f"a window of {policy.window:,} and {vllm_config.max_in_flight_tokens:,} tokens in flight, which "
            f"is {(needed - available) / 2**20:,.2f} MiB more than there is. Lower --kv-window or "
            f"--max-num-batched-tokens{full_layers}, or raise --gpu-memory-utilization or "
            "--kv-cache-memory-bytes."
        )


PATCH = Patch(
    reason="vLLM takes the stream limit for the cache size. It would advise a lower --max-model-len and "
    "report room for billions of tokens.",
    retire_when="The KV cache managers word these messages.",
    is_required=False,
    wraps={
        "vllm.v1.core.kv_cache_planning:_check_enough_kv_cache_memory": _check_memory,
        "vllm.v1.core.kv_cache_planning:update_kv_cache_capacity": _skip_capacity_line,
        "vllm.v1.engine.core:update_kv_cache_capacity": _skip_capacity_line,
    },
)
