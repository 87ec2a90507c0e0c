"""A plan's rows. Each is an engine config made from `vllm serve` flags, with no model loaded."""

import argparse
import os
from dataclasses import asdict, dataclass
from typing import Any

from vllm_sink.cpu_mode import CPU_MODE_VARIABLE
from vllm_sink.policy import Settings, SinkPolicy, default_ceiling
from vllm_sink.tools.arguments import sink_flags
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.loading import loading
from vllm_sink.tools.offline import engine_arguments

GIB = 2**30
RESERVED_SHARE = 0.08
DEFAULT_CACHES = (1024, 4096, 16384, 65536)
# vLLM's defaults for the tokens and the sequences in a step, by the least GPU memory.
STEP_LIMITS = {160 * GIB: (16384, 1024), 70 * GIB: (8192, 1024), 0: (2048, 256)}


@dataclass(frozen=True)
class Row:
    window: int | None
    """None for full attention."""
    tokens_in_view: int
    stream_bytes: int
    streams: int
    """0 where the server would not start."""
    idle_chats: int
    parked_chats: int | None
    host_bytes: int
    """Pinned by each worker."""
    default_ceiling: int | None
    """On a request's pin."""


@dataclass(frozen=True)
class Plan:
    """Bytes are those on each GPU."""

    model: str
    pin: int
    shared_pin: int
    weight_bytes: int | None
    """None where --kv-cache-memory-bytes gave the pool."""
    pool_bytes: int
    rows: list[Row]


def make_plan(args: argparse.Namespace) -> Plan:
    # The plan is for the GPU described, not for one that this machine may have.
    os.environ[CPU_MODE_VARIABLE] = "1"
    flags = _with_step_limits(args)
    stock = engine_arguments(args.model, flags)
    given_pool, utilization = stock.kv_cache_memory_bytes, stock.gpu_memory_utilization
    full = _engine_config(args.model, stock)
    from vllm_sink.scheduler.capacity import host_table_bytes
    from vllm_sink.startup.model_support import shared_window
    from vllm_sink.tools.plan import layers, pool, weights

    context, pin = full.model_config.max_model_len, args.shared_pin + args.pin
    windows = sorted(set(args.windows or default_windows(pin, min(context, shared_window(full) or context))))
    configs = [
        _engine_config(args.model, engine_arguments(args.model, flags, sink_flags(pin, window)))
        for window in windows
    ]
    pool.check_plannable(full)
    length = args.stream_length or context
    if not pin < length <= context:
        raise UserError(
            f"--stream-length must be above the pin of {pin:,} tokens, and at most the {context:,} that "
            "full attention can hold."
        )
    if length < context:
        full = _engine_config(args.model, engine_arguments(args.model, [*flags, f"--max-model-len={length}"]))
    num_gpus = full.parallel_config.tensor_parallel_size
    if given_pool:
        weight_bytes, pool_bytes = None, given_pool
    else:
        weight_bytes = (args.weights or weights.total_bytes(full.model_config)) // num_gpus
        reserve = RESERVED_SHARE * args.gpu_memory if args.reserve is None else args.reserve
        pool_bytes = int(args.gpu_memory * (utilization or 1) - reserve) - weight_bytes
        if pool_bytes <= 0:
            raise UserError(
                f"The weights take {weight_bytes / GIB:,.1f} GiB on each GPU and leave no room for a KV "
                "cache. Spread them over more GPUs, as in: -- --tensor-parallel-size 2"
            )
    with layers.posing_as_first_rank(num_gpus):
        # Windows first: what the policy refuses should be refused with its cause.
        *fits, whole = (pool.fit(config, pool_bytes, args.shared_pin) for config in (*configs, full))
    rows = [Row(None, length, **asdict(whole), host_bytes=host_table_bytes(full), default_ceiling=None)]
    for window, config, fit in zip(windows, configs, fits, strict=True):
        # A stream that ends before it evicts holds what it would under full attention.
        counts = asdict(fit if pin + window <= length or not fit.streams else whole)
        policy = SinkPolicy.of(config)
        assert policy is not None
        ceiling = default_ceiling(Settings.sink_tokens, window, policy.trained_length)
        in_view = min(pin + window, length)
        rows.append(
            Row(window, in_view, **counts, host_bytes=host_table_bytes(config), default_ceiling=ceiling)
        )
    return Plan(args.model, args.pin, args.shared_pin, weight_bytes, pool_bytes, rows)


def default_windows(pin: int, largest_cache: int) -> list[int]:
    """Round caches for the default pin."""
    windows = [cache - Settings.sink_tokens for cache in DEFAULT_CACHES]
    room = largest_cache - pin
    return [window for window in windows if window <= room] or [max(1, room // 2)]


def _with_step_limits(args: argparse.Namespace) -> list[str]:
    """The user's vLLM flags, after the defaults of the GPU described."""
    tokens, sequences = next(limits for memory, limits in STEP_LIMITS.items() if args.gpu_memory >= memory)
    tokens = engine_arguments(args.model, args.vllm_flags).max_num_batched_tokens or tokens
    return [
        f"--max-num-batched-tokens={tokens}",
        f"--max-num-seqs={min(sequences, tokens)}",
        *args.vllm_flags,
    ]


def _engine_config(model: str, arguments: Any) -> Any:
    with loading(model):
        return arguments.create_engine_config()
