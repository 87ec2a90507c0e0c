"""What the scheduler reports about the policy after each step, and how that reaches the API server.

It travels in vLLM's `SchedulerStats`, which has no field for plugins. The policy refuses KV connectors, so
their field is free; the exporter empties it again before any stock logger looks.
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
    scheduler_stats.kv_connector_stats = {_KEY: (time.time(), *vars(sink_stats).values())}


def detach(scheduler_stats: SchedulerStats | None) -> Report | None:
    """Take the report out. Stats that the scheduler did not make carry none."""
    if scheduler_stats is None or not scheduler_stats.kv_connector_stats:
        return None
    made_at, *values = scheduler_stats.kv_connector_stats[_KEY]
    scheduler_stats.kv_connector_stats = None
    return Report(made_at, SinkStats(*values))
