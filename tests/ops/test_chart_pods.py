"""What the chart's pods ask for, where they run and what runs beside the server."""

import runpy
import subprocess

import pytest
from ops.chart import container_of, init_containers_of, launch_of, pod_templates, render, served_model

from vllm_sink.policy import Settings

GIB = 1024
SPOT = [{"key": "spot", "operator": "Exists"}]


def memory_request(**values):
    objects = render(model="m", **values)
    (item,) = [item for item in objects.values() if pod_templates(item)]
    return pod_templates(item)[-1]["spec"]["containers"][0]["resources"]["requests"]["memory"]


@pytest.mark.parametrize(
    ("values", "gib"),
    [
        ({}, 8 + 4 + 4),
        ({"gpus": 8}, 8 + 8 * (4 + 4)),
        ({"gpus": 2, "policy": {"streamLimit": 2**24}}, 8 + 2 * (4 + 64)),
        ({"extraArgs": ["--kv-stream-limit", 2**24, "--max_num_seqs=64"]}, 8 + 4 + 4),
        ({"extraArgs": ["--max-num-seqs", "1", "--seed=0", "--max-num-seqs", "256"]}, 8 + 4 + 1),
        ({"gpus": 2, "kvOffloadingSize": 100}, 8 + 2 * (4 + 4) + 100),
        ({"extraArgs": ["--kv-offloading-size=0.5"]}, 8 + 4 + 4 + 0.5),
        ({"ray": {"mode": "serve", "engineArgs": {"max_num_seqs": 512}}}, 8 + 4 + 2),
    ],
)
def test_the_memory_request_follows_gpus_stream_limit_and_offloading(values, gib):
    assert memory_request(**values) == f"{int(gib * GIB)}Mi"


@pytest.mark.parametrize(
    ("policy", "settings"),
    [
        ({}, {}),
        ({"window": 2**20, "sinkTokens": 2**10}, {"window": 2**20, "sink_tokens": 2**10}),
        ({"window": 64, "fullLayers": [0]}, {"window": 64, "full_layers": [0]}),
    ],
)
def test_the_chart_s_default_stream_limit_is_the_policy_s(policy, settings):
    length = 2**22
    limit = Settings.parse({"name": "sink", **settings}).resolve(length, length, 2).stream_limit
    assert memory_request(policy=policy, maxModelLen=length) == f"{12 * GIB + limit * 4 * 1024 // 2**20}Mi"


def test_the_user_s_request_wins_and_a_limit_caps_the_chart_s():
    assert memory_request(gpus=8, resources={"requests": {"memory": "20Gi"}}) == "20Gi"
    assert memory_request(gpus=8, resources={"limits": {"memory": "64G"}}) == "64G"
    assert memory_request(resources={"limits": {"memory": 64 * 2**30}}) == f"{16 * GIB}Mi"


def test_shared_memory_holds_the_offloaded_blocks():
    (pod,) = pod_templates(render(model="m", kvOffloadingSize=100, shmSize="0.5Gi")["Deployment/llm"])
    (shm,) = [volume for volume in pod["spec"]["volumes"] if volume["name"] == "shm"]
    assert shm["emptyDir"]["sizeLimit"] == f"{100 * GIB + 512}Mi"


def test_another_gpu_resource_is_asked_for_and_ray_is_told_the_count():
    cluster = render("multi-node", gpuResource="nvidia.com/gpu.shared")["RayCluster/llm"]
    for pod in pod_templates(cluster):
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu.shared": 8}
    assert cluster["spec"]["workerGroupSpecs"][0]["rayStartParams"]["num-gpus"] == "8"


def test_init_containers_run_before_the_cache_check_and_sidecars_keep_running():
    as_root = {"name": "chown", "image": "a:1", "securityContext": {"runAsUser": 0}}
    deployment = render("chat", initContainers=[as_root], sidecars=[{"name": "logs", "image": "b:1"}])[
        "Deployment/llm"
    ]
    containers = init_containers_of(deployment)
    assert list(containers) == ["chown", "check-cache", "logs"]
    assert containers["chown"] == as_root
    assert containers["logs"]["restartPolicy"] == "Always"
    assert containers["logs"]["securityContext"] == container_of(deployment)["securityContext"]


def test_a_claim_that_cannot_be_written_stops_the_pod_with_the_cause(tmp_path):
    def check(root):
        deployment = render("chat", env={"VLLM_CACHE_ROOT": str(root)})["Deployment/llm"]
        command, env = launch_of(init_containers_of(deployment)["check-cache"])
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert check(tmp_path / "vllm").returncode == 0
    # Root, who runs the tests in CI, is not stopped by permissions.
    (tmp_path / "file").touch()
    refused = check(tmp_path / "file" / "vllm")
    assert (refused.returncode, "fsGroup" in refused.stdout) == (1, True)


def test_compiled_kernels_are_kept_on_the_claim():
    _, env = launch_of(container_of(render("chat")["Deployment/llm"]))
    for name in ("TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"):
        assert env[name].startswith("/cache/")


def test_the_router_and_the_serve_head_have_their_own_tolerations():
    (router,) = pod_templates(render("chat", sessionRouter={"tolerations": SPOT})["Deployment/llm-router"])
    head, worker = pod_templates(render("ray-serve", ray={"headTolerations": SPOT})["RayService/llm"])
    assert router["spec"]["tolerations"] == head["spec"]["tolerations"] == SPOT
    assert "tolerations" not in worker["spec"]


def test_scaling_ray_serve_changes_only_what_kuberay_passes_on():
    small, large = (
        render("ray-serve", autoscaling={"minReplicas": low, "maxReplicas": high})["RayService/llm"]["spec"]
        for low, high in [(1, 2), (20, 200)]
    )
    assert small["rayClusterConfig"] == large["rayClusterConfig"]
    assert small["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplicas"] > 200
    assert "max_replicas: 200" in large["serveConfigV2"]


@pytest.mark.parametrize(
    ("strategy", "percent"),
    [({}, 12), ({"rollingUpdate": {"maxSurge": 0}}, 0), ({"rollingUpdate": {"maxSurge": "50%"}}, 50)],
)
def test_ray_serve_surges_as_the_strategy_says(strategy, percent):
    assert served_model(strategy=strategy)["deployment_config"]["max_surge_percent"] == percent


def test_the_serve_head_keeps_the_name_that_kuberay_selects():
    head, _ = pod_templates(
        render("ray-serve", podLabels={"app.kubernetes.io/name": "mine"})["RayService/llm"]
    )
    assert "app.kubernetes.io/name" not in head["metadata"]["labels"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_ray_reads_the_drain_time_and_the_session_header(monkeypatch):
    constants = pytest.importorskip("ray._private.ray_constants")
    _, worker = pod_templates(render("ray-serve", drainSeconds=77, sessionHeader="X-Chat")["RayService/llm"])
    for name, value in launch_of(worker["spec"]["containers"][0])[1].items():
        monkeypatch.setenv(name, value)
    assert runpy.run_path(constants.__file__)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] == 77
    assert runpy.run_module("ray.serve._private.constants")["SERVE_SESSION_ID"] == "x-chat"


@pytest.mark.parametrize(
    ("example", "unavailable", "available"),
    [("multi-node", 1, 0), ("ray-serve", 1, 1), ("ray-serve", "10%", 1)],
)
def test_a_ray_budget_is_a_plain_count_that_lets_a_node_drain(example, unavailable, available):
    objects = render(example, podDisruptionBudget={"enabled": True, "maxUnavailable": unavailable})
    budget = objects["PodDisruptionBudget/llm-server"]["spec"]
    assert (budget["minAvailable"], "maxUnavailable" in budget) == (available, False)
