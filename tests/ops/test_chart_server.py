"""The command and environment that the chart renders for the CPU example, run as a real server."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from ops.chart import container_of, launch_of, render
from ops.programs import eventually, get, program, running
from ops.workload import completion
from support.server import Server, free_port
from support.tiny import tiny_model

pytestmark = pytest.mark.slow

# Enough that both streams are still running when the signal comes.
OUTPUT_TOKENS = 1500
NAME = "it's $(HOME) ${a} --b"


def passes(probe, container):
    (port,) = [port for port in container["ports"] if port["name"] == probe["httpGet"]["port"]]
    return get(f"http://127.0.0.1:{port['containerPort']}{probe['httpGet']['path']}").is_success


def finish_stream(server, seed):
    body = completion(
        620, OUTPUT_TOKENS, seed, model=NAME, stream=True, stream_options={"include_usage": True}
    )
    events = server.http.post("/v1/completions", json=body).text.split("\n\n")
    *_, last_token, usage, done = (event.removeprefix("data: ") for event in events if event)
    return json.loads(last_token)["choices"][0]["finish_reason"], json.loads(usage)["usage"], done


def test_the_cpu_pod_passes_its_probes_evicts_and_drains(tmp_path):
    port = free_port()
    values = {"model": tiny_model(), "servedModelName": NAME, "port": port, "extraArgs": ["--host=127.0.0.1"]}
    container = container_of(render("cpu", **values)["Deployment/llm"])
    command, env = launch_of(container)
    # The volumes move, and the server stays on loopback. The rest of the environment is the chart's alone.
    env = {name: f"{tmp_path}{value}" if value.startswith("/") else value for name, value in env.items()}
    env |= {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")}
    # Beside another test, threads that wait for one another take minutes.
    env["OMP_NUM_THREADS"] = "1"

    with running([program(command[0]), *command[1:]], tmp_path / "server.log", env) as process:
        eventually(lambda: passes(container["startupProbe"], container), process)
        assert passes(container["readinessProbe"], container)
        server = Server(f"http://127.0.0.1:{port}", child=None)
        with ThreadPoolExecutor() as pool:
            streams = [pool.submit(finish_stream, server, seed) for seed in range(2)]
            eventually(lambda: server.metric("vllm_sink_evicting_streams") == 2, process)
            assert passes(container["livenessProbe"], container)
            # A running stream is counted only every few steps.
            eventually(lambda: server.metric("vllm_sink_evicted_tokens_total", model_name=NAME) > 0, process)
            process.send_signal(signal.SIGTERM)
            for stream in streams:
                reason, usage, done = stream.result()
                assert (reason, usage["completion_tokens"], done) == ("length", OUTPUT_TOKENS, "[DONE]")
        assert process.wait(300) == 0
        assert "draining in-flight requests count=2" in (tmp_path / "server.log").read_text()
        with pytest.raises(httpx.ConnectError):
            passes(container["readinessProbe"], container)
