"""Two real servers behind the chart's router, which finds them in a real API server, and behind LiteLLM."""

import itertools
import json
import os
from contextlib import ExitStack

import httpx
import pytest
import yaml
from ops.api_server import api_server
from ops.caddy import caddy
from ops.chart import container_of, init_containers_of, launch_of, pod_templates, render
from ops.programs import DEPLOY, eventually, get, program, running
from ops.workload import endless_stream
from support.children import Child
from support.server import DEFAULT_FLAGS, Server, _run_vllm, free_port
from support.tiny import tiny_model

pytestmark = pytest.mark.slow

ADDRESSES = ["127.0.0.2", "127.0.0.3"]
KEY, GATEWAY_KEY = "server-key", "sk-gateway-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
WINDOW, BLOCK = 128, 16
# The chance that one replica gets them all is about 1 in 30,000.
NUM_CHATS = 16


@pytest.fixture(scope="module")
def objects():
    flags = [*DEFAULT_FLAGS, "--served-model-name", "chat", "--enable-prompt-tokens-details"]
    router = {"enabled": True, "byPrefix": True, "prefixArgs": [f"--prometheus-port={free_port()}"]}
    values = {"model": tiny_model(), "port": free_port(), "policy": {"window": WINDOW}}
    return render("cpu", **values, extraArgs=flags, sessionRouter=router)


@pytest.fixture(scope="module")
def replicas(objects, tmp_path_factory):
    container = container_of(objects["Deployment/llm"])
    command, _ = launch_of(container)
    store = f"sqlite:///{tmp_path_factory.mktemp('store')}/chats.db"
    env = {"VLLM_API_KEY": KEY, "KV_SESSION_STORE": store, "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with ExitStack() as stack:
        servers = []
        for address in ADDRESSES:
            child = Child(_run_vllm, [*command, f"--host={address}"], None, env=env)
            stack.callback(child.stop)
            servers.append(Server(f"http://{address}:{container['ports'][0]['containerPort']}", child))
        for server in servers:
            eventually(lambda server=server: is_healthy(server))
        yield servers


def is_healthy(server):
    assert server.child.process.is_alive(), server.log
    return server.http.get("/health").is_success


@pytest.fixture(scope="module")
def cluster(objects, tmp_path_factory):
    """Holds the router's account, and a ready pod for each replica."""
    (template,) = pod_templates(objects["Deployment/llm"])
    pods = [
        {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {**template["metadata"], "name": address}}
        for address in ADDRESSES
    ]
    access = [objects[f"{kind}/llm-router"] for kind in ("ServiceAccount", "Role", "RoleBinding")]
    with api_server(tmp_path_factory.mktemp("cluster")) as client:
        client("kubectl", "create", "--filename=-", input=yaml.safe_dump_all(access + pods))
        for address in ADDRESSES:
            status = {
                "phase": "Running",
                "podIP": address,
                "conditions": [{"type": "Ready", "status": "True"}],
            }
            patch = json.dumps({"status": status})
            client("kubectl", "patch", "pod", address, "--subresource=status", "--patch", patch)
        yield client


@pytest.fixture(scope="module")
def prefix_router(objects, replicas, cluster, tmp_path_factory):
    """The sidecar, with the rights of its pod's account. Yields what lists the replicas that it knows."""
    folder, deployment = tmp_path_factory.mktemp("prefix-router"), objects["Deployment/llm-router"]
    config = json.loads(cluster("kubectl", "config", "view", "--output=json"))
    account = pod_templates(deployment)[0]["spec"]["serviceAccountName"]
    config["users"][0]["user"] = {"token": cluster("kubectl", "create", "token", account).strip()}
    (folder / "kubeconfig").write_text(json.dumps(config))
    (name, *arguments), _ = launch_of(init_containers_of(deployment)["vllm-router"])
    env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig"), "HF_HUB_OFFLINE": "1"}

    def known():
        return {worker["url"] for worker in get("http://127.0.0.1:30000/workers").json()["workers"]}

    with running([program(name), *arguments], folder / "router.log", env) as process:
        eventually(lambda: known() == {server.url for server in replicas}, process)
        yield known


@pytest.fixture(scope="module")
def router(objects, prefix_router, tmp_path_factory):
    with caddy(tmp_path_factory.mktemp("caddy"), objects, "127.0.0.1", ADDRESSES) as client:
        client.headers.update(AUTHORIZED)
        yield client


@pytest.fixture(scope="module")
def litellm(router, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("litellm"), free_port()
    env = {
        "CHAT_URL": str(router.base_url.join("/v1")),
        "CHAT_API_KEY": KEY,
        "LITELLM_MASTER_KEY": GATEWAY_KEY,
    }
    # Otherwise it downloads these tables.
    tables = [
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    ]
    env |= {f"LITELLM_LOCAL_{table}": "True" for table in tables}
    env |= {"HOME": str(folder), "PATH": os.defpath, "HF_HUB_OFFLINE": "1"}
    command = [program("litellm"), "--config", DEPLOY / "litellm" / "config.yaml"]
    with running([*command, "--host", "127.0.0.1", "--port", port], folder / "litellm.log", env) as process:
        eventually(lambda: get(f"http://127.0.0.1:{port}/health/liveliness").is_success, process)
        headers = {"Authorization": f"Bearer {GATEWAY_KEY}"}
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=60
        ) as client:
            yield client


def ask(client, messages, path="/v1/chat/completions", headers=None, **body):
    fields = ("input", "max_output_tokens") if path == "/v1/responses" else ("messages", "max_tokens")
    body = {"model": "chat", **dict(zip(fields, (messages, 2), strict=True)), **body}
    return client.post(path, json=body, headers=headers)


def user(text):
    return {"role": "user", "content": text}


def answered(replicas):
    return [server.metric("vllm:request_success_total") for server in replicas]


def hold_chats(client, name, path="/v1/chat/completions", num_turns=3):
    """Interleaved chats that outgrow the cache. Returns each one's usage, turn by turn."""
    chats, usages = [[] for _ in range(NUM_CHATS)], [[] for _ in range(NUM_CHATS)]
    for turn in range(num_turns):
        for number, messages in enumerate(chats):
            messages.append(user(f"{number:02} {name} {turn}. ".ljust(80, "x")))
            usages[number].append(ask(client, messages, path).raise_for_status().json()["usage"])
            messages.append({"role": "assistant", "content": "Yes."})
    return usages


def prompt_and_cached(usage):
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    if "input_tokens_details" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + usage["cache_creation_input_tokens"] + cached, cached


def count_cold_turns(usages):
    turns = [pair for chat in usages for pair in itertools.pairwise(map(prompt_and_cached, chat))]
    return sum(cached < prompt // BLOCK * BLOCK for (prompt, _), (_, cached) in turns)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_chats_without_a_header_stay_on_their_replica_and_use_both(router, replicas, path):
    before = answered(replicas)
    usages = hold_chats(router, path, path)
    assert all(chat[-1]["kv_evicted_tokens"] > 0 for chat in usages)
    assert count_cold_turns(usages) == 0
    assert all(new > old for new, old in zip(answered(replicas), before, strict=True))


def test_caddy_alone_moves_such_chats(replicas, tmp_path):
    plain = render("cpu", port=httpx.URL(replicas[0].url).port, sessionRouter={"enabled": True})
    with caddy(tmp_path, plain, "127.0.0.9", ADDRESSES) as client:
        client.headers.update(AUTHORIZED)
        assert count_cold_turns(hold_chats(client, "plain", num_turns=2)) > 0


def test_the_router_checks_the_key_and_hides_its_own_routes(router):
    assert ask(router, [user("Hello")], headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert router.get("/workers").status_code == 404


def test_stored_chats_work_through_the_router(router):
    first = ask(router, "Hello", "/v1/responses").raise_for_status().json()
    second = ask(router, "Again", "/v1/responses", previous_response_id=first["id"]).raise_for_status().json()
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]
    assert router.delete(f"/v1/responses/{second['id']}").is_success


def test_litellm_keeps_chats_warm_and_passes_on_the_usage(litellm):
    usages = hold_chats(litellm, "litellm")
    assert count_cold_turns(usages) == 0
    assert all(chat[-1]["kv_evicted_tokens"] > 0 for chat in usages)


def test_litellm_passes_on_the_session_header(litellm, replicas):
    before = answered(replicas)
    for number in range(NUM_CHATS):
        ask(litellm, [user(f"{number:02} " * 30)], headers={"X-Session-ID": "one"}).raise_for_status()
    eventually(lambda: sum(answered(replicas)) == sum(before) + NUM_CHATS)
    assert sorted(new - old for new, old in zip(answered(replicas), before, strict=True)) == [0, NUM_CHATS]


def test_litellm_knows_the_length_error_and_passes_on_a_request_s_settings(litellm):
    too_long = [user("Hello"), {"role": "assistant", "content": "Yes."}, user("x" * 900)]
    refused = ask(litellm, too_long)
    assert (refused.status_code, "ContextWindowExceededError" in refused.text) == (400, True)
    clipped = ask(litellm, too_long, vllm_xargs={"kv_overflow": "clip"}, stream=True).raise_for_status()
    assert int(clipped.headers["llm_provider-x-kv-evicted-tokens"]) > 0
    assert clipped.text.endswith("data: [DONE]\n\n")


def test_a_stopping_pod_keeps_its_streams_and_gets_no_more_chats(router, replicas, cluster, prefix_router):
    def streams():
        return [server.metric("vllm:num_requests_running") for server in replicas]

    def generated():
        return replicas[0].metric("vllm:generation_tokens_total")

    with endless_stream(router, "chat", seed=0), endless_stream(router, "chat", seed=1):
        eventually(lambda: streams() == [1, 1], seconds=60)
        cluster("kubectl", "delete", "pod", ADDRESSES[0], "--wait=false")
        eventually(lambda: prefix_router() == {replicas[1].url}, seconds=60)
        at_removal = generated()
        eventually(lambda: generated() > at_removal + 50, seconds=60)
    eventually(lambda: streams() == [0, 0], seconds=60)
    before = answered(replicas)[0]
    assert count_cold_turns(hold_chats(router, "after", num_turns=2)) == 0
    assert answered(replicas)[0] == before
