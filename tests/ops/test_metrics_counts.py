"""The metrics of real engines equal an independent count."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from ops.programs import eventually, get
from ops.workload import (
    BLOCK,
    BLOCK_BYTES,
    FLAGS,
    POOL,
    SINKS,
    WINDOW,
    complete,
    completion,
    endless_stream,
    evicted_blocks,
    overfill_the_pool,
)
from prometheus_client.mmap_dict import MmapedDict
from prometheus_client.parser import text_string_to_metric_families
from support.engine import Engine
from support.server import serve
from support.tiny import random_tokens, tiny_model

from vllm_sink.policy import rewind_margin

PREFIX = "vllm_sink_"


@pytest.fixture(scope="module")
def server():
    with serve(tiny_model(), *FLAGS, "--enable-prompt-tokens-details") as server:
        yield server


def samples(server):
    """From a new connection, which any of several API servers may take."""
    families = text_string_to_metric_families(get(f"{server.url}/metrics").text)
    return [sample for family in families for sample in family.samples]


def totals(server, **labels):
    found = Counter()
    for sample in samples(server):
        if labels.items() <= sample.labels.items():
            found[sample.name.removeprefix(PREFIX)] += sample.value
    return found


def idle_totals(server):
    eventually(lambda: totals(server)["window_blocks"] == 0)
    return totals(server)


@pytest.mark.parametrize(
    ("prompt", "output", "pin"),
    [(60, 12, SINKS), (8, 130, SINKS), (130, 6, SINKS), (150, 20, 40), (100, 4, 0)],
)
def test_a_cold_stream_is_counted_exactly(server, prompt, output, pin):
    before = idle_totals(server)
    complete(server, prompt, output, seed=prompt, vllm_xargs={"kv_sink_tokens": pin})
    added = idle_totals(server) - before
    expected = {
        "evicted_blocks_total": evicted_blocks(prompt + output, pin),
        "evicted_tokens_total": max(prompt + output - pin - WINDOW, 0),
        "computed_prompt_tokens_total": prompt,
        "skipped_prompt_tokens_total": 0,
        "stream_length_tokens_count": 1,
        "stream_length_tokens_sum": prompt + output,
        "pin_size_tokens_count": 1,
        "pin_size_tokens_sum": pin,
    }
    assert {name: added[name] for name in expected} == expected


@pytest.mark.parametrize(("max_tokens", "n"), [(1, 1), (4, 2)])
def test_a_chat_is_counted_as_its_last_turn_reports(server, max_tokens, n):
    """Random bytes come back as other tokens, so most replies are not found in the prefix cache."""
    before, messages = idle_totals(server), []
    options = {"max_tokens": max_tokens, "n": n, "seed": 0, "ignore_eos": True}
    for turn in range(25):
        messages.append({"role": "user", "content": f"Turn {turn} of {n}."})
        reply = server.post("/v1/chat/completions", messages=messages, **options).raise_for_status().json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    usage, added = reply["usage"], idle_totals(server) - before
    assert added["evicted_tokens_total"] == usage["kv_evicted_tokens"] > 10 * WINDOW
    length = usage["prompt_tokens"] + max_tokens
    assert added["evicted_blocks_total"] == evicted_blocks(length, usage["kv_pinned_tokens"])


def test_each_prompt_token_is_computed_skipped_or_cached(server):
    before = idle_totals(server)
    complete(server, 3000, 1, seed=1)
    cold = idle_totals(server) - before
    assert cold["computed_prompt_tokens_total"] + cold["skipped_prompt_tokens_total"] == 3000
    # Two layers reach back two windows. The rewind margin below them is computed too.
    needed = SINKS + 2 * (WINDOW - 1) + 1 + rewind_margin(WINDOW)
    assert 0 <= cold["computed_prompt_tokens_total"] - needed < BLOCK

    cached = complete(server, 3000, 1, seed=1)["usage"]["prompt_tokens_details"]["cached_tokens"]
    warm = idle_totals(server) - before - cold
    assert (warm["computed_prompt_tokens_total"], warm["skipped_prompt_tokens_total"]) == (3000 - cached, 0)
    assert cached == 3000 // BLOCK * BLOCK


def test_gauges_follow_a_stream_and_return_to_rest(server):
    before = idle_totals(server)

    def evicting():
        now = totals(server)
        evicted = now["evicted_blocks_total"] - before["evicted_blocks_total"]
        return evicted > 2 and now

    with endless_stream(server.http):
        during = eventually(evicting, seconds=120)
    assert (during["pinned_blocks"], during["evicting_streams"]) == (1, 1)
    # The counter is brought up to date once in a block's worth of steps.
    evicted = during["evicted_blocks_total"] - before["evicted_blocks_total"]
    assert during["saved_bytes"] / BLOCK_BYTES - evicted in (-1, 0, 1)
    assert during["window_blocks"] in (4, 5, 6)
    assert during["pinned_blocks"] + during["window_blocks"] + during["free_blocks"] == POOL - 1

    after = idle_totals(server)
    assert [after[name] for name in ("pinned_blocks", "evicting_streams", "saved_bytes")] == [0, 0, 0]
    assert after["free_blocks"] == POOL - 1
    assert after["stream_length_tokens_count"] == before["stream_length_tokens_count"] + 1


def test_a_preempted_stream_is_computed_again_but_finishes_once(server):
    before = idle_totals(server)
    overfill_the_pool(server, seed=100)
    added = idle_totals(server) - before
    assert added["vllm:num_preemptions_total"] > 0
    assert added["computed_prompt_tokens_total"] > 8 * 8
    assert added["evicted_tokens_total"] == 8 * (88 - SINKS - WINDOW)
    assert (added["stream_length_tokens_count"], added["stream_length_tokens_sum"]) == (8, 8 * 88)


@pytest.mark.parametrize(
    ("reason", "body"),
    [
        ("pin_ceiling", {"vllm_xargs": {"kv_sink_tokens": 100}}),
        ("bad_argument", {"vllm_xargs": {"kv_sink_tokens": -1}}),
        ("overflow", {"vllm_xargs": {"kv_overflow": "none"}}),
        ("stream_limit", {"max_tokens": 2**20, "min_tokens": 2**20}),
    ],
)
def test_a_refusal_is_counted_once_under_its_reason(server, reason, body):
    name = "refused_requests_total"
    before, before_reason = totals(server)[name], totals(server, reason=reason)[name]
    assert server.post("/v1/completions", **{**completion(200, 1, seed=0), **body}).status_code == 400
    assert (totals(server)[name], totals(server, reason=reason)[name]) == (before + 1, before_reason + 1)


def test_labels_are_the_settings_and_nothing_of_a_request(server):
    ours = [sample for sample in samples(server) if sample.name.startswith(PREFIX)]
    (info,) = [sample for sample in ours if sample.name == PREFIX + "policy_info"]
    assert info.value == 1
    assert info.labels.items() >= {"window": "64", "sink_tokens": "16", "max_sink_tokens": "64"}.items()
    labels = {label for sample in ours if sample is not info for label in sample.labels}
    assert labels == {"model_name", "engine", "le", "reason"}
    events = {f"{PREFIX}{event}_requests_total" for event in ("evicted_context", "cut", "clipped")}
    assert events <= {sample.name for sample in ours}


def log_and_read(llm):
    from prometheus_client import REGISTRY

    llm.llm_engine.do_log_stats()
    labels = {"model_name": llm.model_config.served_model_name, "engine": "0"}
    return REGISTRY.get_sample_value(PREFIX + "evicted_blocks_total", labels)


@pytest.mark.slow
def test_an_offline_engine_counts_and_logs_nothing_spurious():
    with Engine(tiny_model(), {"window": WINDOW}, disable_log_stats=False) as engine:
        engine.generate([random_tokens(100)], max_tokens=38)
        assert engine.call(log_and_read) == evicted_blocks(138) > 0
        assert "Avg prompt throughput" in engine.log
        assert "KV fetch" not in engine.log and "KV Transfer" not in engine.log


@pytest.mark.slow
def test_with_stats_off_nothing_is_exported_and_refusals_still_work():
    with serve(tiny_model(), *FLAGS, "--disable-log-stats") as server:
        complete(server, 100, 4, seed=0)
        refused = server.post("/v1/completions", **completion(200, 1, 0, vllm_xargs={"kv_sink_tokens": 100}))
        assert refused.status_code == 400
        assert [sample.name for sample in samples(server) if sample.name.startswith(PREFIX)] == []


@pytest.mark.slow
def test_two_api_servers_report_each_of_two_engines(tmp_path):
    streams = [(stream % 3 // 2, 100 + 16 * (stream % 2), stream) for stream in range(12)]

    def send(rank, prompt, seed):
        body = completion(prompt, 6, seed, model=server.model)
        headers = {"X-data-parallel-rank": str(rank)}
        url = f"{server.url}/v1/completions"
        httpx.post(url, json=body, headers=headers, trust_env=False, timeout=600).raise_for_status()

    flags = [*FLAGS, "--max-num-seqs", 2, "--data-parallel-size", 2, "--api-server-count", 2]
    with serve(tiny_model(), *flags, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}) as server:
        eventually(lambda: server.log.count("Application startup complete") == 2)
        for _ in range(6):
            assert get(f"{server.url}/v1/models").json()["data"][0]["kv_window"] == WINDOW
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(lambda stream: send(*stream), streams))
        for rank in (0, 1):
            lengths = [prompt + 6 for home, prompt, _ in streams if home == rank]
            expected = {
                "evicted_blocks_total": sum(map(evicted_blocks, lengths)),
                "stream_length_tokens_sum": sum(lengths),
                "free_blocks": POOL - 1,
                "policy_info": 1,
            }
            eventually(
                lambda rank=rank: totals(server, engine=str(rank))["free_blocks"] == POOL - 1, seconds=60
            )
            for _ in range(6):
                found = totals(server, engine=str(rank))
                assert {name: found[name] for name in expected} == expected
    recorded_by = {
        path
        for path in tmp_path.glob("histogram_*.db")
        for key, value, *_ in MmapedDict.read_all_values_from_file(path)
        if PREFIX in key and value
    }
    assert len(recorded_by) == 2
