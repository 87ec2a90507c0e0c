"""The chart's multi-node arguments on vLLM's Ray executor, with two workers on one local Ray."""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from subprocess import Popen

import pytest
from ops.chart import container_of, launch_of, pod_templates, render
from ops.local_ray import local_ray, ray_actors
from ops.programs import eventually, get, program, running
from ops.workload import BLOCK, SINKS, WINDOW, endless_stream
from support.exactness import assert_exact
from support.server import MODEL_NAME, Server
from support.tiny import random_tokens, tiny_model

pytestmark = pytest.mark.slow


@dataclass
class Head:
    server: Server
    process: Popen
    env: dict


@pytest.fixture(scope="module")
def cluster():
    values = {"model": tiny_model(), "servedModelName": MODEL_NAME, "gpus": 1, "policy": {"window": WINDOW}}
    flags = ["--host=127.0.0.1", "--dtype=float32", "--block-size", BLOCK, "--kv-cache-memory-bytes", 2**26]
    return render("multi-node", **values, extraArgs=flags)["RayCluster/llm"]


@pytest.fixture(scope="module")
def head(cluster, tmp_path_factory):
    folder, container = tmp_path_factory.mktemp("ray"), container_of(cluster)
    command, env = launch_of(container)
    with local_ray(folder, env) as ray:
        # `local_ray` has done what the first half of the head's command does.
        command = [program("vllm"), "serve", *command[len(container["command"]) :]]
        with running(command, folder / "server.log", ray.env) as process:
            server = Server("http://127.0.0.1:8000", child=None)
            eventually(lambda: server.http.get("/health").is_success, process, seconds=900)
            (folder / "server.pid").write_text(str(process.pid))
            yield Head(server, process, ray.env)


@pytest.fixture(scope="module")
def server(head):
    return head.server


def test_two_ray_workers_match_the_oracle_and_evict(server):
    assert len(ray_actors("RayWorker")) == 2
    assert_exact(
        tiny_model(), server.complete(random_tokens(250), max_tokens=30, prompt_logprobs=0), SINKS, WINDOW
    )
    assert server.metric("vllm_sink_evicted_tokens_total") == 280 - SINKS - WINDOW


def test_a_request_s_pin_and_the_horizon_reach_both_workers(server):
    result = server.complete(random_tokens(1500, seed=1), pin=40, max_tokens=20)
    assert_exact(tiny_model(), result, 40, WINDOW)
    assert server.metric("vllm_sink_skipped_prompt_tokens_total") > 1000


def test_a_ray_node_passes_the_worker_pod_s_probes(server, cluster):
    (worker,) = pod_templates(cluster)[1]["spec"]["containers"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert get("http://127.0.0.1:{port}{path}".format(**worker[probe]["httpGet"])).is_success


def test_a_stopping_worker_makes_the_head_drain_and_waits_for_it(head, cluster, tmp_path):
    (worker,) = pod_templates(cluster)[1]["spec"]["containers"]
    _, *arguments = worker["lifecycle"]["preStop"]["exec"]["command"]

    def refuses_requests():
        return head.server.post("/v1/completions", prompt="a", max_tokens=1).is_server_error

    with ExitStack() as stack:
        with endless_stream(head.server.http) as stream:
            hook = stack.enter_context(running([sys.executable, *arguments], tmp_path / "hook.log", head.env))
            eventually(refuses_requests, hook)
            lines, deadline = stream.iter_lines(), time.monotonic() + 1
            while time.monotonic() < deadline:
                assert '"error"' not in next(lines)
            assert hook.poll() is None
        assert head.process.wait(300) == 0
        assert hook.wait(300) == 0
