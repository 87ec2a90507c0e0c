"""What the scheduler reports about the policy after each step, and how that reaches the API server.

It travels in vLLM's `SchedulerStats`, which has no field for plugins. So it takes a key among the KV
connector's figures, which the exporter removes again before any stock logger looks.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.v1.metrics.stats import SchedulerStats

_KEY = "vllm_sink"


@dataclass
class SinkStats:
    """Block figures add up the policy's KV cache groups; a block shared by several streams counts once."""

    # Since the previous report.
    evicted_blocks: int = 0
    evicted_tokens: int = 0
    computed_prompt_tokens: int = 0
    """Tokens run through the model at admission or after a preemption: neither cached nor skipped."""
    skipped_prompt_tokens: int = 0
    """Tokens that the horizon jumped over."""
    parked_blocks: int = 0
    """Blocks of any group that were copied to host memory."""
    resumed_requests: int = 0
    resumed_blocks: int = 0
    """Blocks of any group that those requests loaded from host memory."""
    finished_stream_lengths: list[int] = field(default_factory=list)
    finished_pin_sizes: list[int] = field(default_factory=list)

    # Now.
    pinned_blocks: int = 0
    window_blocks: int = 0
    free_blocks: int = 0
    evicting_streams: int = 0
    saved_bytes: int = 0
    """What full attention would hold for the live streams beyond what they hold, on one worker."""


class Report(NamedTuple):
    made_at: float
    stats: SinkStats


def attach(scheduler_stats: SchedulerStats, sink_stats: SinkStats) -> None:
    """Another thread serialises the report later, so the caller must not reuse its lists."""
    report = (time.time(), *vars(sink_stats).values())
    scheduler_stats.kv_connector_stats = {**(scheduler_stats.kv_connector_stats or {}), _KEY: report}


def detach(scheduler_stats: SchedulerStats | None) -> Report | None:
    """Take the report out. Stats that the scheduler did not make carry none."""
    if scheduler_stats is None or _KEY not in (scheduler_stats.kv_connector_stats or ()):
        return None
    made_at, *values = scheduler_stats.kv_connector_stats.pop(_KEY)
    scheduler_stats.kv_connector_stats = scheduler_stats.kv_connector_stats or None
    return Report(made_at, SinkStats(*values))
