"""Prometheus scrapes a real evicting server; every dashboard, alert and KEDA query must say what happened."""

import math
from types import SimpleNamespace

import pytest
from ops.chart import render
from ops.programs import eventually, program
from ops.prometheus import DASHBOARD, QUERIES, prometheus
from ops.workload import (
    BLOCK_BYTES,
    FLAGS,
    POOL,
    complete,
    completion,
    endless_stream,
    overfill_the_pool,
)
from support.server import serve
from support.tiny import tiny_model

pytestmark = pytest.mark.slow

HOUR = 3600
RATES = {
    ("Evicted tokens", "{{model_name}}"): "vllm_sink_evicted_tokens_total",
    ("Evicted blocks", "{{model_name}}"): "vllm_sink_evicted_blocks_total",
    ("Prompt tokens", "computed"): "vllm_sink_computed_prompt_tokens_total",
    ("Prompt tokens", "cached"): "vllm:prefix_cache_hits_total",
    ("Prompt tokens", "skipped"): "vllm_sink_skipped_prompt_tokens_total",
    ("Preemptions", "preemptions"): "vllm:num_preemptions_total",
    ("Throughput", "{{model_name}}"): "vllm:generation_tokens_total",
}


def next_scrape(monitor, address):
    """The time of a scrape that began after this call."""
    (now,) = monitor.api("query", query="time()")["result"][:1]
    return eventually(lambda: monitor.value(f'timestamp(up{{instance="{address}"}}) > {now}'))


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """Warm traffic, then cold traffic with refusals and preemptions, then one endless stream."""
    program("prometheus")
    objects = render("chat")
    with (
        serve(tiny_model(), *FLAGS) as server,
        serve(tiny_model(), "--served-model-name", "stock") as stock,
    ):
        address, stock_address = (each.url.removeprefix("http://") for each in (server, stock))
        with prometheus(tmp_path_factory.mktemp("prometheus"), objects, [address, stock_address]) as monitor:
            for _ in range(5):
                complete(server, 3000, 1, seed=0)
            warm_until = next_scrape(monitor, address)
            for seed in range(1, 25):
                complete(server, 200, 1, seed)
            for _ in range(3):
                server.post("/v1/completions", **completion(200, 1, 0, vllm_xargs={"kv_sink_tokens": 100}))
            overfill_the_pool(server, seed=100)
            overfill_the_pool(server, seed=200)
            cold_until = next_scrape(monitor, address)
            counts = {
                name: server.metric(name) for name in [*RATES.values(), "vllm:prefix_cache_queries_total"]
            }
            with endless_stream(server.http):
                eventually(lambda: server.metric("vllm_sink_evicting_streams"))
                streaming_at = next_scrape(monitor, address)
            yield SimpleNamespace(**locals())


def panel(scene, title, legend, time=None):
    return scene.monitor.panel(title, legend, model_name="model", time=time or scene.cold_until)


def single(scene, *args):
    ((_, value),) = panel(scene, *args)
    return value


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_finds_its_model_and_no_other(scene, query):
    series = panel(scene, *query)
    assert series
    assert all(math.isfinite(value) for _, value in series)
    if (query[1] or "").startswith("{{"):
        assert all(labels.keys() == {query[1].strip("{}")} for labels, _ in series)
    assert scene.monitor.panel(*query, model_name="other") == []


@pytest.mark.parametrize("query", RATES)
def test_a_rate_adds_up_to_its_counter(scene, query):
    assert single(scene, *query) * HOUR == pytest.approx(scene.counts[RATES[query]])
    assert scene.counts[RATES[query]] > 0


def test_request_panels_equal_what_was_sent(scene):
    def by_label(*query):
        return {
            next(iter(labels.values())): round(rate * HOUR) for labels, rate in panel(scene, *query) if rate
        }

    assert by_label("Finished requests", "{{finished_reason}}") == {"length": 5 + 24 + 16}
    assert by_label("Refused requests", "{{reason}}") == {"pin_ceiling": 3}
    assert by_label("Throughput", "{{model_name}}") == {"model": 5 + 24 + 16 * 80}
    sent = 5 * 3000 + 24 * 200 + 16 * 8
    assert single(scene, "Prefix hits", "hit rate") == pytest.approx(4 * 2992 / sent)


def test_quantiles_fall_in_the_buckets_of_what_was_sent(scene):
    assert 128 < single(scene, "Stream length", "p50") <= 256
    assert 2048 < single(scene, "Stream length", "p99") <= 4096
    assert 8 < single(scene, "Pin size", "p50") <= 16
    for title in ("Time to first token", "Time between tokens"):
        assert 0 < single(scene, title, "p50") <= single(scene, title, "p90") <= single(scene, title, "p99")


def test_gauge_panels_show_the_endless_stream(scene):
    def during(title, *legends):
        return [single(scene, title, legend, scene.streaming_at) for legend in legends]

    pinned, window, free = during("KV blocks", "pinned", "window", "free")
    assert (pinned, pinned + window + free) == (1, POOL - 1)
    assert during("Streams", "evicting", "running", "waiting") == [1, 1, 0]
    (saved,) = during("KV memory saved", "saved")
    assert saved > 0 and saved % BLOCK_BYTES == 0


def test_the_settings_table_and_the_variables_list_the_server(scene):
    ((labels, engines),) = panel(scene, "Settings", None)
    assert (labels["window"], labels["job"], engines) == ("64", "llm", 1)
    offered = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = variable["query"].removeprefix("label_values(").removesuffix(")").split(", ")
        match = {"match[]": series.replace("$job", "llm").replace("$namespace", "ai")}
        offered[variable["name"]] = scene.monitor.api(f"label/{label}/values", **match)
    assert offered == {"namespace": ["ai"], "job": ["llm"], "model_name": ["model"]}


def alerting(scene, name, time, replace=("", "")):
    (group,) = scene.objects["PrometheusRule/llm"]["spec"]["groups"]
    (rule,) = [rule for rule in group["rules"] if rule["alert"] == name]
    return [labels for labels, _ in scene.monitor.query(rule["expr"].replace(*replace), time=time)]


@pytest.mark.parametrize("alert", ["VllmSinkPreempting", "VllmSinkPinsRefused", "VllmSinkReuseCollapsed"])
def test_an_alert_s_condition_holds_after_the_trouble_and_not_before(scene, alert):
    # The cold phase stands in for the last quarter of an hour.
    recent = ("15m", f"{round(1000 * (scene.cold_until - scene.warm_until))}ms")
    assert alerting(scene, alert, scene.warm_until, recent) == []
    assert alerting(scene, alert, scene.cold_until, recent) == [
        {"namespace": "ai", "job": "llm", "model_name": "model"}
    ]


def test_prometheus_raises_the_inactive_alert_for_the_stock_server_only(scene):
    (group,) = scene.monitor.api("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    (alert,) = next(rule["alerts"] for rule in group["rules"] if rule["name"] == "VllmSinkPolicyInactive")
    assert alert["annotations"]["summary"] == f"{scene.stock_address} serves stock without the sink policy."


def test_keda_s_queries_give_one_number_each(scene):
    triggers = scene.objects["ScaledObject/llm"]["spec"]["triggers"]
    answers = {
        trigger["name"]: scene.monitor.query(trigger["metadata"]["query"], time=scene.streaming_at)
        for trigger in triggers
    }
    assert answers == {"waiting": [({}, 0)], "running": [({}, 1)]}
