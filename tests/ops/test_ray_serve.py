"""The chart's Serve application on a real local Ray, placed as on GPUs. The last test kills a replica."""

import itertools
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import pytest
from ops.chart import container_of, launch_of, pod_templates, render, serve_config
from ops.local_ray import local_ray, ray_actors
from ops.programs import eventually, get
from ops.prometheus import QUERIES, prometheus
from ops.workload import WINDOW, complete, completion, endless_stream
from support.server import MODEL_NAME, Server
from support.tiny import tiny_model

pytestmark = pytest.mark.slow

# The chance that one replica gets them all is about 1 in 10,000.
NUM_CHATS = 16


@dataclass
class Turn:
    text: str
    prompt_tokens: int
    cached_tokens: int


class Chat:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.messages = [{"role": "system", "content": f"{name} " * 4}]

    def say(self, text):
        self.messages.append({"role": "user", "content": text})
        turn = self.ask()
        self.messages.append({"role": "assistant", "content": turn.text})
        return turn

    def ask(self):
        answer = self.server.client.chat.completions.create(
            model=MODEL_NAME,
            messages=self.messages,
            max_tokens=6,
            temperature=0,
            extra_body={"ignore_eos": True},
            extra_headers={"X-Session-ID": self.name},
        )
        usage = answer.usage
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
        return Turn(answer.choices[0].message.content, usage.prompt_tokens, cached)


@pytest.fixture(scope="module")
def objects():
    engine = {"enable_prompt_tokens_details": True, "kv_cache_memory_bytes": 2**26, "dtype": "float32"}
    engine |= {"block_size": 16, "max_num_batched_tokens": 512, "long_prefill_token_threshold": 256}
    return render(
        "ray-serve",
        model=tiny_model(),
        servedModelName=MODEL_NAME,
        policy={"window": WINDOW},
        autoscaling={"minReplicas": 1, "maxReplicas": 2, "targetRunning": 1},
        ray={"ingressReplicas": 1, "engineArgs": engine},
    )


def wait_for_replicas(ray, count):
    def has_them():
        status = ray.status()
        # Ray Serve would try again for a long time.
        assert "Traceback" not in ray.log_path.read_text()
        return status["replicas"] == count and status["state"] == "RUNNING"

    eventually(has_them, ray.process, seconds=1200)


@pytest.fixture(scope="module")
def server(objects, tmp_path_factory):
    """Starts with one replica; two open streams make Ray Serve add the other."""
    config = serve_config(objects)
    deployment = config["applications"][0]["args"]["llm_configs"][0]["deployment_config"]
    deployment["autoscaling_config"] |= {"upscale_delay_s": 0, "downscale_delay_s": 3600}
    _, env = launch_of(container_of(objects["RayService/llm"]))
    with local_ray(tmp_path_factory.mktemp("ray"), env, config) as ray:
        server = Server("http://127.0.0.1:8000", child=None)
        wait_for_replicas(ray, 1)
        with ExitStack() as streams:
            for seed in range(2):
                streams.enter_context(endless_stream(server.http, seed=seed))
            eventually(lambda: len(ray_actors("LLMServer")) == 2, ray.process)
        wait_for_replicas(ray, 2)
        yield server


@pytest.fixture(scope="module")
def chats(server):
    """Each with its turns so far. From the first turn on, a chat is longer than the cache."""
    chats = [Chat(server, f"chat {number:02}") for number in range(NUM_CHATS)]
    rounds = [[chat.say(f"{chat.name}, turn {turn}. " * 2) for chat in chats] for turn in range(3)]
    return list(zip(chats, zip(*rounds, strict=True), strict=True))


def test_chats_return_to_their_window(chats):
    for _, turns in chats:
        assert turns[0].prompt_tokens > WINDOW + 16
        for before, turn in itertools.pairwise(turns):
            assert turn.cached_tokens >= before.prompt_tokens // 16 * 16


def test_requests_without_a_session_reach_both_replicas(server):
    body = completion(100, 1, seed=7)
    usages = [server.post("/v1/completions", **body).raise_for_status().json()["usage"] for _ in range(24)]
    assert sum(not (usage["prompt_tokens_details"] or {}).get("cached_tokens") for usage in usages) == 2


def test_a_replica_checks_requests_as_vllm_serve_does(server):
    response = server.post("/v1/completions", **completion(200, 1, 0, vllm_xargs={"kv_sink_tokens": 100}))
    assert response.status_code == 400
    assert "--kv-max-sink-tokens" in response.text


def test_the_node_passes_the_pods_probes(server, objects):
    for pod in pod_templates(objects["RayService/llm"]):
        (container,) = pod["spec"]["containers"]
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            path, port = (container[probe]["httpGet"][key] for key in ("path", "port"))
            assert get(f"http://127.0.0.1:{ports.get(port, port)}{path}").is_success


@pytest.fixture(scope="module")
def monitor(server, objects, tmp_path_factory):
    with prometheus(tmp_path_factory.mktemp("prometheus"), objects, ["127.0.0.1:8080"]) as monitor:
        yield monitor


def test_idle_replicas_stay_in_ray_s_metrics(monitor):
    # Ray has dropped vLLM's own gauges by then.
    ours_remain = "count(vllm_sink_policy_info) == 2 and count(vllm_sink_free_blocks > 0) == 2"
    assert eventually(
        lambda: monitor.query(f"{ours_remain} and absent(vllm:num_requests_running)"), seconds=90
    )


def test_ray_s_metrics_count_exactly_and_feed_the_dashboard(server, monitor):
    def small_pins():
        return monitor.value('vllm_sink_pin_size_tokens_bucket{le=~"8(.0)?"}')

    for seed in range(3):
        complete(server, 2000, 2, seed, vllm_xargs={"kv_sink_tokens": 7})
    server.post("/v1/completions", **completion(200, 1, 0, vllm_xargs={"kv_overflow": "none"}))
    complete(server, 200, 1, 0, truncate_prompt_tokens=-1)
    eventually(lambda: small_pins() == 3, seconds=90)
    assert monitor.value('vllm_sink_refused_requests_total{reason="overflow"}') == 1

    # Ray shows a counter only once it has counted, and nothing has been preempted, clipped or parked.
    missing = set(QUERIES) - {("Preemptions", "preemptions"), ("Requests with forgotten text", "clipped")}
    missing -= {query for query in QUERIES if query[0] in ("Parked chats resuming", "Host memory traffic")}

    def all_found():
        missing.difference_update([query for query in missing if monitor.panel(*query)])
        return not missing

    with endless_stream(server.http), suppress(TimeoutError):
        eventually(all_found, seconds=90)
    assert missing == set()


def test_a_killed_replica_s_chats_go_on_with_the_same_answers(chats):
    ray_actors("LLMServer")[0].kill()
    hits = []
    for chat, turns in chats:
        chat.messages.pop()
        again = chat.ask()
        assert again.text == turns[-1].text
        hits.append(again.cached_tokens > WINDOW)
    assert set(hits) == {True, False}, "some chats moved, and the others kept their windows"
    assert len({turns[-1].text for _, turns in chats}) > NUM_CHATS // 2
