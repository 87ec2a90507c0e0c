"""Exports the scheduler's reports wherever vLLM exports its own metrics: Prometheus or Ray."""

import functools
from dataclasses import asdict, fields
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase, PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats

from vllm_sink.metrics import catalog
from vllm_sink.metrics.refusals import export_refusals
from vllm_sink.metrics.stats import SinkStats
from vllm_sink.metrics.transport import detach
from vllm_sink.policy import SinkPolicy

_LABELS = ["model_name", "engine"]


class _Families:
    """The metrics, built from the classes of a stock logger."""

    def __init__(self, stock: type[PrometheusStatLogger]) -> None:
        def counter(name: str, meaning: str, labels: list[str]) -> Any:
            return stock._counter_cls(catalog.PREFIX + name, meaning, labels)

        def gauge(name: str, meaning: str, labels: list[str]) -> Any:
            # Each report reaches one API server of several, so the newest value is the true one.
            return stock._gauge_cls(catalog.PREFIX + name, meaning, labels, multiprocess_mode="mostrecent")

        self.counters = {name: counter(name, meaning, _LABELS) for name, meaning in catalog.COUNTERS.items()}
        self.gauges = {name: gauge(name, meaning, _LABELS) for name, meaning in catalog.GAUGES.items()}
        self.histograms = {
            field: stock._histogram_cls(catalog.PREFIX + name, meaning, _LABELS, buckets=bounds)
            for field, (name, meaning, bounds) in catalog.HISTOGRAMS.items()
        }
        self.refusals = counter(*catalog.REFUSALS, ["model_name", "reason"])
        self.info = gauge(*catalog.INFO, _LABELS + [field.name for field in fields(SinkPolicy)])


@functools.cache
def _families_of(stock: type) -> _Families:
    """A name can be registered only once, and a process may build several engines."""
    return _Families(stock)


class _EngineSeries:
    """One engine's series, with their labels bound once."""

    def __init__(self, families: _Families, labels: list[Any]) -> None:
        self.counters, self.gauges, self.histograms = (
            [(field, family.labels(*labels)) for field, family in kind.items()]
            for kind in (families.counters, families.gauges, families.histograms)
        )

    def record(self, stats: SinkStats) -> None:
        for field, counter in self.counters:
            if amount := getattr(stats, field):
                counter.inc(amount)
        for field, gauge in self.gauges:
            gauge.set(getattr(stats, field))
        for field, histogram in self.histograms:
            for value in getattr(stats, field):
                histogram.observe(value)


class SinkStatLogger(AggregateStatLoggerBase):
    """Must record before the stock loggers, which cannot read the report that it takes out."""

    def __init__(self, vllm_config: VllmConfig, policy: SinkPolicy, stock: PrometheusStatLogger) -> None:
        families = _families_of(stock.__class__)
        labels = stock.per_engine_labelvalues
        settings = [_label_value(value) for value in asdict(policy).values()]
        self._engines = {index: _EngineSeries(families, values) for index, values in labels.items()}
        self._infos = [families.info.labels(*values, *settings) for values in labels.values()]
        export_refusals(vllm_config.model_config.served_model_name, families.refusals)

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: object,
        mm_cache_stats: object = None,
        engine_idx: int = 0,
    ) -> None:
        if stats := detach(scheduler_stats):
            self._engines[engine_idx].record(stats)

    def log_engine_initialized(self) -> None:
        for info in self._infos:
            info.set(1)


def _label_value(setting: object) -> str:
    if isinstance(setting, tuple):
        return ",".join(map(str, setting))
    return "" if setting is None else str(setting)
