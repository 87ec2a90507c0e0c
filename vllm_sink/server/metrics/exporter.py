"""Exports the scheduler's reports wherever vLLM exports its own metrics: Prometheus or Ray."""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from typing import Any

from prometheus_client import Gauge
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase, PrometheusStatLogger, StatLoggerManager
from vllm.v1.metrics.stats import SchedulerStats

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy
from vllm_sink.scheduler.capacity import pin_ceiling
from vllm_sink.scheduler.stats import Report, SinkStats, detach
from vllm_sink.server.metrics import catalog
from vllm_sink.server.metrics.request_counts import export_request_counts

_LABELS = ["model_name", "engine"]
# Ray drops a gauge that was not set for two of its export intervals, which are at least a second long.
_RAY_REFRESH_SECONDS = 1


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
        self.events = {event: counter(*entry, ["model_name"]) for event, entry in catalog.EVENTS.items()}
        self.info = gauge(*catalog.INFO, _LABELS + [field.name for field in fields(SinkPolicy)])


@functools.cache
def _families_of(stock: type) -> _Families:
    """A name can be registered only once, and a process may build several engines."""
    return _Families(stock)


def _timed_setter(gauge: Any) -> Callable[[float, float], None]:
    """Sets a value as of a time. Otherwise a busy API server could overwrite another's newer report."""
    if isinstance(gauge, Gauge):
        return gauge._value.set
    return lambda value, _: gauge.set(value)


class _EngineSeries:
    """One engine's series, with their labels bound once."""

    def __init__(self, families: _Families, labels: list[Any], settings: list[str]) -> None:
        self.info = families.info.labels(*labels, *settings)
        self._counters, gauges, self._histograms = (
            [(field, family.labels(*labels)) for field, family in kind.items()]
            for kind in (families.counters, families.gauges, families.histograms)
        )
        self._gauge_setters = [(field, _timed_setter(gauge)) for field, gauge in gauges]
        self._latest = Report(0, SinkStats())

    def record(self, report: Report) -> None:
        self._latest = report
        self.set_gauges()
        for field, counter in self._counters:
            if amount := getattr(report.stats, field):
                counter.inc(amount)
        for field, histogram in self._histograms:
            for value in getattr(report.stats, field):
                histogram.observe(value)

    def set_gauges(self) -> None:
        made_at, stats = self._latest
        for field, set_gauge in self._gauge_setters:
            set_gauge(getattr(stats, field), made_at)


class SinkStatLogger(AggregateStatLoggerBase):
    """Must record before the stock loggers, which cannot read the report that it takes out."""

    def __init__(self, vllm_config: VllmConfig, policy: SinkPolicy, stock: PrometheusStatLogger) -> None:
        families = _families_of(stock.__class__)
        labels = stock.per_engine_labelvalues
        in_force = replace(policy, max_sink_tokens=pin_ceiling(vllm_config))
        settings = [_label_value(value) for value in asdict(in_force).values()]
        self.engines = {index: _EngineSeries(families, values, settings) for index, values in labels.items()}
        export_request_counts(vllm_config.model_config.served_model_name, families.refusals, families.events)
        if stock._gauge_cls is not Gauge:
            threading.Thread(target=_keep_gauges_alive, args=[weakref.ref(self)], daemon=True).start()

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: object,
        mm_cache_stats: object = None,
        engine_idx: int = 0,
    ) -> None:
        if report := detach(scheduler_stats):
            self.engines[engine_idx].record(report)

    def log_engine_initialized(self) -> None:
        for engine in self.engines.values():
            engine.info.set(1)


def _keep_gauges_alive(reference: weakref.ref[SinkStatLogger]) -> None:
    """An idle engine sends no reports, and would vanish from Ray's metrics."""
    while logger := reference():
        for engine in logger.engines.values():
            engine.info.set(1)
            engine.set_gauges()
        del logger
        time.sleep(_RAY_REFRESH_SECONDS)


def _label_value(setting: object) -> str:
    if isinstance(setting, tuple):
        return ",".join(map(str, setting))
    return "" if setting is None else str(setting)


def _add_exporter(
    original: Original, self: StatLoggerManager, vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> None:
    original(self, vllm_config, *args, **kwargs)
    if policy := SinkPolicy.of(vllm_config):
        stock = next(logger for logger in self.stat_loggers if isinstance(logger, PrometheusStatLogger))
        self.stat_loggers.insert(0, SinkStatLogger(vllm_config, policy, stock))


PATCH = Patch(
    reason="A vllm.stat_logger_plugins entry point would turn stats on for every server, policy or not, and "
    "the offline LLM does not load it.",
    retire_when="Stat logger plugins can decline an engine, and SchedulerStats has a field for them.",
    is_required=True,
    wraps={"vllm.v1.metrics.loggers:StatLoggerManager.__init__": _add_exporter},
)
