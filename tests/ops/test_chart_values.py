"""What the chart renders from its values, and which values it refuses."""

import json
import os
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest
import yaml
from ops.chart import (
    CHART,
    EXAMPLES,
    VERSION,
    container_of,
    launch_of,
    pod_templates,
    render,
    serve_config,
    served_model,
)
from ops.programs import DEPLOY, run

from vllm_sink.policy import Settings
from vllm_sink.startup.store_flags import URL_VARIABLE

AWKWARD = "a b\n'\"; $(HOME) $$ ${HOME} `id` {{ .Release.Name }} \\ # é: <x>"
EVERY_SETTING = {
    "sinkTokens": 0,
    "window": 2_000_000,
    "streamLimit": 2**30,
    "pin": "none",
    "maxSinkTokens": 64,
    "overflow": "all",
    "fullLayers": [0, 3],
    "horizonWindows": 2,
    "recallTokens": 512,
}


def server_launch(**values):
    return launch_of(container_of(render(**{"model": "m", **values})["Deployment/llm"]))


def test_every_setting_becomes_its_flag():
    command, _ = server_launch(policy=EVERY_SETTING)
    assert " ".join(command[4:-2]) == (
        "--kv-policy=sink --kv-full-layers 0 3 --kv-horizon-windows 2 --kv-max-sink-tokens 64 "
        "--kv-overflow all --kv-pin none --kv-recall-tokens 512 --kv-sink-tokens 0 "
        "--kv-stream-limit 1073741824 --kv-window 2000000"
    )


def test_every_setting_reaches_ray_serve():
    given = served_model(policy=EVERY_SETTING)["engine_kwargs"]["additional_config"]
    assert set(given["kv_policy"]) == {field.name for field in fields(Settings)}
    assert Settings.parse(given["kv_policy"]) == Settings(
        "sink", 0, 2_000_000, 2**30, "none", 64, "all", (0, 3), 2, 512
    )


def test_values_stay_text_in_the_command():
    command, env = server_launch(
        model=AWKWARD,
        servedModelName=AWKWARD,
        extraArgs=["--chat-template", AWKWARD, 4_000_000, 0.9, "", "no"],
        env={"NOTE": AWKWARD, "COUNT": 4_000_000, "VLLM_NO_USAGE_STATS": 0},
    )
    assert command[:3] == ["vllm", "serve", AWKWARD]
    assert f"--served-model-name={AWKWARD}" in command
    assert command[-6:] == ["--chat-template", AWKWARD, "4000000", "0.9", "", "no"]
    assert (env["NOTE"], env["COUNT"], env["VLLM_NO_USAGE_STATS"]) == (AWKWARD, "4000000", "0")


def test_values_stay_text_in_the_serve_config():
    values = {"model": AWKWARD, "servedModelName": "no", "ray": {"engineArgs": {"chat_template": AWKWARD}}}
    model = served_model(**values)
    assert model["model_loading_config"] == {"model_id": "no", "model_source": AWKWARD}
    assert model["engine_kwargs"]["chat_template"] == AWKWARD


def test_the_ray_head_starts_ray_then_becomes_vllm(tmp_path):
    for name in ("ray", "vllm"):
        recorder = tmp_path / name
        recorder.write_text('#!/bin/sh\nprintf "%s\\0" $$ "$@" > "$0.args"\n')
        recorder.chmod(0o755)
    command, _ = launch_of(container_of(render("multi-node", extraArgs=[AWKWARD])["RayCluster/llm"]))
    with subprocess.Popen(command, env={"PATH": f"{tmp_path}:{os.defpath}", "HOME": str(tmp_path)}) as shell:
        pass
    pid, *vllm_args = (tmp_path / "vllm.args").read_text().split("\0")[:-1]
    assert int(pid) == shell.pid == int((tmp_path / "server.pid").read_text())
    assert (vllm_args[0], vllm_args[-1]) == ("serve", AWKWARD)
    assert {"--tensor-parallel-size=8", "--pipeline-parallel-size=2"} < set(vllm_args)

    ray_start = pytest.importorskip("ray.scripts.scripts").start
    options = ray_start.make_context("start", (tmp_path / "ray.args").read_text().split("\0")[2:-1]).params
    assert (options["head"], options["block"], options["num_gpus"]) == (True, False, 8)


def test_secrets_are_references():
    env = container_of(render("chat")["Deployment/llm"])["env"]
    assert {item["name"]: item["valueFrom"]["secretKeyRef"] for item in env if "value" not in item} == {
        "HF_TOKEN": {"name": "huggingface", "key": "token"},
        "VLLM_API_KEY": {"name": "chat-api-key", "key": "api-key"},
    }


def test_the_stores_url_comes_from_a_secret():
    container = container_of(render("cpu", sessionStoreSecret={"name": "chats"})["Deployment/llm"])
    reference = {"secretKeyRef": {"name": "chats", "key": "url"}}
    assert {"name": URL_VARIABLE, "valueFrom": reference} in container["env"]


def test_offloading_and_expiry_reach_the_engine():
    command, _ = server_launch(kvOffloadingSize=0.5, sessionDays=7, sessionStoreSecret={"name": "chats"})
    assert {"--kv-offloading-size=0.5", "--kv-session-days=7"} < set(command)
    assert served_model(kvOffloadingSize=64)["engine_kwargs"]["kv_offloading_size"] == 64


def test_the_first_chart_s_values_still_render():
    values = yaml.safe_load(Path(__file__).with_name("first_values.yaml").read_text())
    values |= {"model": "m", "sessionRouter": {**values["sessionRouter"], "enabled": True}}
    objects = render(**values)
    container = container_of(objects["Deployment/llm"])
    assert container["image"] == f"vllm-sink:{VERSION}"
    assert container["resources"]["requests"]["memory"] == "16Gi"
    assert objects["Deployment/llm-router"]["spec"]["replicas"] == 2


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_is_exact_and_stock_prometheus_selects_it(example):
    objects = render(example)
    engines = json.dumps([item for item in objects.values() if pod_templates(item)])
    assert "horizon" not in engines
    for name in objects.keys() & {"ServiceMonitor/llm", "PrometheusRule/llm"}:
        assert objects[name]["metadata"]["labels"]["release"] == "monitoring"


def test_emptied_values_render():
    assert "Deployment/llm" in render(model="m", ray={"engineArgs": None}, resources={"requests": None})


def test_by_default_nothing_needs_an_operator():
    assert set(render(model="m")) == {"Deployment/llm", "Service/llm", "Service/llm-replicas"}


@pytest.mark.parametrize(("example", "gpus"), [("chat", 1), ("cpu", None)])
def test_a_pod_outlasts_its_drain_and_asks_for_its_gpus(example, gpus):
    deployment = render(example, drainSeconds=77)["Deployment/llm"]
    container = container_of(deployment)
    delay = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert "--shutdown-timeout=77" in container["args"]
    assert pod_templates(deployment)[0]["spec"]["terminationGracePeriodSeconds"] > delay + 77
    assert container["resources"].get("limits", {}).get("nvidia.com/gpu") == gpus


def test_keda_owns_the_replica_count():
    assert "replicas" not in render("chat")["Deployment/llm"]["spec"]


def test_a_claim_for_one_node_is_freed_before_the_next_pod_starts():
    objects = render("cpu", cache={"createClaim": True, "accessMode": "ReadWriteOnce"})
    assert objects["Deployment/llm"]["spec"]["strategy"] == {"type": "Recreate"}


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_service_selects_pods_that_have_its_port(example):
    objects = render(example).values()
    pods = [pod for item in objects for pod in pod_templates(item)]
    for service in (item["spec"] for item in objects if item["kind"] == "Service"):
        (pod,) = [pod for pod in pods if service["selector"].items() <= pod["metadata"]["labels"].items()]
        ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
        assert [ports[port["targetPort"]] for port in service["ports"]] == [service["ports"][0]["port"]]


def test_the_chart_ships_the_dashboard_and_this_release_s_alerts(tmp_path):
    objects = render("chat")
    shipped = json.loads(objects["ConfigMap/llm-dashboard"]["data"]["vllm-sink.json"])
    assert shipped == json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())

    rules = objects["PrometheusRule/llm"]["spec"]
    for rule in rules["groups"][0]["rules"]:
        assert rule["expr"].count("{") == rule["expr"].count('{job="llm",namespace="ai"') > 0
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    assert "5 rules found" in run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_the_plain_serve_config_is_the_chart_s():
    plain = yaml.safe_load((DEPLOY / "ray" / "serve.yaml").read_text())
    assert plain["applications"] == serve_config(render("ray-serve"))["applications"]


def test_the_schema_knows_every_value():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(schema["properties"]) == {"global", *yaml.safe_load((CHART / "values.yaml").read_text())}


@pytest.mark.parametrize(
    ("example", "values", "message"),
    [
        (None, {}, "Name the model"),
        ("cpu", {"image": {"repository": ""}}, "names no image"),
        ("cpu", {"ingress": {"enabled": True, "host": "a.example"}}, "open the model to anyone"),
        ("cpu", {"httpRoute": {"enabled": True, "parentRefs": [{"name": "g"}]}}, "open the model to anyone"),
        ("cpu", {"httpRoute": {"enabled": True}}, "parentRefs"),
        ("cpu", {"sessionHeader": "X-Id {"}, "/sessionHeader"),
        ("cpu", {"sessionDays": 7}, "needs sessionStoreSecret"),
        ("cpu", {"sessionRouter": {"byPrefix": True}}, "needs sessionRouter.enabled"),
        ("cpu", {"sidecars": [{"name": "logs"}]}, "/sidecars/0"),
        ("chat", {"port": 30000}, "vllm-router listens"),
        ("chat", {"networkPolicy": {"enabled": True}}, "would shut out"),
        ("chat", {"extraArgs": ["--kv-session-store", "sqlite:///a.db"]}, "cannot share an SQLite"),
        (
            "chat",
            {"kvOffloadingSize": 64, "resources": {"limits": {"memory": "64Gi"}}},
            "pins at least 66560 MiB",
        ),
        (
            "ray-serve",
            {"ingress": {"enabled": True, "host": "a.example"}, "env": {"VLLM_API_KEY": "unused"}},
            "open the model to anyone",
        ),
        ("cpu", {"model": "--help"}, "/model"),
        ("cpu", {"replicaCount": 2}, "replicaCount"),
        ("cpu", {"policy": {"windw": 5}}, "windw"),
        ("cpu", {"policy": {"window": 0}}, "/policy/window"),
        ("cpu", {"policy": {"window": "4k"}}, "/policy/window"),
        ("cpu", {"policy": {"pin": "all"}}, "/policy/pin"),
        ("cpu", {"extraArgs": "--a b"}, "/extraArgs"),
        ("cpu", {"hfTokenSecret": "hf_123"}, "/hfTokenSecret"),
        ("cpu", {"image": {"tag": "latest"}}, "Name a version"),
        ("cpu", {"image": {"repository": "host:5000/a:latest"}}, "/image/repository"),
        ("cpu", {"ingress": {"enabled": True}}, "ingress.host"),
        ("cpu", {"autoscaling": {"enabled": True}}, "prometheusUrl"),
        ("cpu", {"ray": {"nodes": 2}}, "ray.nodes needs"),
        ("cpu", {"ray": {"mode": "multiNode"}}, "cpuMode cannot"),
        ("cpu", {"ray": {"engineArgs": {"seed": 1}}}, "Use extraArgs"),
        ("chat", {"sessionRouter": {"image": "caddy:latest"}}, "Name a version"),
        ("chat", {"cache": {"accessMode": "ReadWriteOnce"}}, "ReadWriteMany"),
        ("chat", {"cache": {"existingClaim": "mine"}}, "not both"),
        ("chat", {"autoscaling": {"minReplicas": 9}}, "minReplicas is above"),
        ("multi-node", {"replicas": 2}, "one replica"),
        ("ray-serve", {"apiKeySecret": {"name": "key"}}, "checks no API key"),
        ("ray-serve", {"sessionStoreSecret": {"name": "chats"}}, "store no chats"),
        ("ray-serve", {"extraArgs": ["--seed=1"]}, "ray.engineArgs"),
        ("ray-serve", {"sessionRouter": {"enabled": True}}, "keeps sessions itself"),
    ],
)
def test_bad_values_are_refused_with_the_cause(example, values, message):
    with pytest.raises(RuntimeError, match=message):
        render(example, **values)
