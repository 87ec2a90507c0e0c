"""Carries `SinkStats` from the scheduler to the front end, inside vLLM's `SchedulerStats`.

vLLM decodes that class by its declared fields and has none for plugins. The policy refuses KV connectors,
so theirs is free; the exporter empties it again before any stock logger looks.
"""

import time
from typing import TYPE_CHECKING, NamedTuple

from vllm_sink.metrics.stats import SinkStats

if TYPE_CHECKING:
    from vllm.v1.metrics.stats import SchedulerStats

_KEY = "vllm_sink"


class Report(NamedTuple):
    made_at: float
    stats: SinkStats


def attach(scheduler_stats: "SchedulerStats", sink_stats: SinkStats) -> None:
    """Another thread serialises the report later, so the caller must not reuse its lists."""
    scheduler_stats.kv_connector_stats = {_KEY: (time.time(), *vars(sink_stats).values())}


def detach(scheduler_stats: "SchedulerStats | None") -> Report | None:
    """Take the report out. Stats that the scheduler did not make carry none."""
    if scheduler_stats is None or not scheduler_stats.kv_connector_stats:
        return None
    made_at, *values = scheduler_stats.kv_connector_stats[_KEY]
    scheduler_stats.kv_connector_stats = None
    return Report(made_at, SinkStats(*values))
