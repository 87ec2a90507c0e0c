"""Reports of one engine reach different API servers, which may record them out of order."""

from dataclasses import fields
from functools import partial
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, multiprocess, values

from vllm_sink.policy import SinkPolicy
from vllm_sink.scheduler.stats import SinkStats, attach, detach


def test_a_late_report_adds_to_counters_but_does_not_turn_gauges_back(tmp_path, monkeypatch):
    from vllm_sink.server.metrics.exporter import _EngineSeries, _Families

    def api_server(pid):
        monkeypatch.setattr(values, "ValueClass", values.MultiProcessValue(lambda: pid))
        kinds = {"_counter_cls": Counter, "_gauge_cls": Gauge, "_histogram_cls": Histogram}
        stock = SimpleNamespace(**{name: partial(kind, registry=None) for name, kind in kinds.items()})
        return _EngineSeries(_Families(stock), ["model", "0"], [""] * len(fields(SinkPolicy)))

    def report(**stats):
        carrier = SimpleNamespace(kv_connector_stats=None)
        attach(carrier, SinkStats(**stats))
        return detach(carrier)

    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    busy, quick = api_server(1), api_server(2)
    older, newer = report(window_blocks=5, evicted_blocks=1), report(window_blocks=0, evicted_blocks=2)
    quick.record(newer)
    busy.record(older)

    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    labels = {"model_name": "model", "engine": "0"}
    assert registry.get_sample_value("vllm_sink_window_blocks", labels) == 0
    assert registry.get_sample_value("vllm_sink_evicted_blocks_total", labels) == 3
