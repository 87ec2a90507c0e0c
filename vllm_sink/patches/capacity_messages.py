"""Patches vLLM's start-up memory check and capacity line, which take the stream limit for the cache size.

They would advise a lower `--max-model-len` and report billions of tokens. The scheduler logs the policy's own
line instead. Messages worded by the KV cache managers would retire this.
"""

from collections.abc import Callable
from typing import Any

from vllm_sink.patches import wrap
from vllm_sink.policy import SinkPolicy


def _skip_capacity_line(original: Callable[..., Any], vllm_config: Any, kv_cache_config: Any) -> None:
    if SinkPolicy.of(vllm_config) is None:
        original(vllm_config, kv_cache_config)


def _check_memory(
    original: Callable[..., Any], builder: Any, vllm_config: Any, groups: Any, available: int, *args: Any
) -> None:
    from vllm.v1.core.kv_cache_planning import _max_memory_usage_bytes_from_groups

    if (policy := SinkPolicy.of(vllm_config)) is not None:
        from vllm_sink.startup.compatibility import check_memory

        check_memory(
            vllm_config, policy, _max_memory_usage_bytes_from_groups(builder, vllm_config, groups), available
        )
    original(builder, vllm_config, groups, available, *args)


def install() -> None:
    from vllm.v1.core import kv_cache_planning
    from vllm.v1.engine import core

    wrap(kv_cache_planning, "_check_enough_kv_cache_memory", _check_memory)
    for module in (core, kv_cache_planning):
        wrap(module, "update_kv_cache_capacity", _skip_capacity_line)
