"""Lets the engine's own planning size the pool, and counts what it holds."""

from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache

from vllm_sink.scheduler import capacity
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.plan.layers import describe_layers

# Large enough for any one stream, so that a row has its bytes even where it does not fit.
BOUNDLESS_BYTES = 2**50


@dataclass(frozen=True)
class Fit:
    stream_bytes: int
    """At steady state, without what all streams share."""
    streams: int
    """0 where the server would not start."""
    idle_chats: int
    parked_chats: int | None
    """None without offloading."""


def check_plannable(config: VllmConfig) -> None:
    obstacles = {
        "pipeline stages": config.parallel_config.pipeline_parallel_size > 1,
        "a speculative draft": config.speculative_config is not None,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise UserError(
            f"plan cannot size {obstacle} from the config of {config.model_config.model}. Start the server: "
            "its start-up line says how many streams fit."
        )


def fit(config: VllmConfig, pool_bytes: int, shared_tokens: int) -> Fit:
    """Every stream begins with the same `shared_tokens`."""
    layers = describe_layers(config)
    resolve_kv_cache_layout(config, [["LBNHC"]], layers.values())
    groups = get_global_kv_cache_groups(config, [layers])
    try:
        planned, _ = plan_kv_cache(config, [layers], [pool_bytes], groups)
        num_usable = capacity.usable_blocks(planned)
    except ValueError:
        (planned, _), num_usable = plan_kv_cache(config, [layers], [BOUNDLESS_BYTES], groups), 0
    block_bytes = capacity.block_bytes(planned)
    shared = capacity.shared_blocks(config, planned, shared_tokens)
    steady = capacity.stream_blocks(config, planned) - shared
    idle = capacity.idle_blocks(config, planned) - shared

    def count(num_blocks: int, each: int) -> int:
        return max(num_blocks - shared, 0) // each

    parked = None
    if (host_gib := config.cache_config.kv_offloading_size) is not None:
        num_host_blocks = int(host_gib * 2**30) // (block_bytes * config.parallel_config.world_size)
        parked = count(num_host_blocks if num_usable else 0, idle)
    return Fit(steady * block_bytes, count(num_usable, steady), count(num_usable, idle), parked)
