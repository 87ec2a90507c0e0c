"""Words the start-up memory check for the policy, and leaves the capacity line to the scheduler."""

from typing import Any

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy


def _skip_capacity_line(original: Original, vllm_config: Any, kv_cache_config: Any) -> None:
    if SinkPolicy.of(vllm_config) is None:
        original(vllm_config, kv_cache_config)


def _check_memory(
    original: Original, builder: Any, vllm_config: Any, groups: Any, available: int, *args: Any
) -> None:
    from vllm.v1.core.kv_cache_planning import _max_memory_usage_bytes_from_groups

    if (policy := SinkPolicy.of(vllm_config)) is not None:
        from vllm_sink.startup.compatibility import check_memory

        check_memory(
            vllm_config, policy, _max_memory_usage_bytes_from_groups(builder, vllm_config, groups), available
        )
    original(builder, vllm_config, groups, available, *args)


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
