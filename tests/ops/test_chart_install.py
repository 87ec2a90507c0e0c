"""Helm 4 installs the chart into a real API server, which finds what lint and dry runs miss."""

import json

import pytest
from ops.api_server import api_server
from ops.chart import CHART, EXAMPLES, example_flags, pod_templates, render
from ops.programs import eventually
from support.shared import shared_file

pytestmark = pytest.mark.slow

EXTRAS = {
    "networkPolicy": {"enabled": True, "from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "podDisruptionBudget": {"enabled": True},
    "initContainers": [{"name": "fetch", "image": "fetch:1"}],
    "sidecars": [
        {"name": "logs", "image": "logs:1", "volumeMounts": [{"name": "tmp", "mountPath": "/logs"}]}
    ],
    "kvOffloadingSize": 1.5,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its namespace enforces the restricted pod-security profile."""
    crds = shared_file("crds")
    with api_server(tmp_path_factory.mktemp("cluster"), ["disruption-controller"]) as client:
        client("kubectl", "label", "namespace", "ai", "pod-security.kubernetes.io/enforce=restricted")
        client("kubectl", "apply", "--server-side", "--filename", crds)
        client("kubectl", "wait", "--for=condition=Established", "--timeout=5m", "crd", "--all")
        yield client


def create_pod(cluster, template):
    pod = {"apiVersion": "v1", "kind": "Pod", **template}
    pod["metadata"] = {**template["metadata"], "name": "trial"}
    return cluster("kubectl", "create", "--dry-run=server", "--filename=-", input=json.dumps(pod))


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_installs_upgrades_and_its_pods_are_admitted(cluster, example):
    assert cluster("helm", "version", "--short").startswith("v4.")
    cluster("helm", "install", example, CHART, *example_flags(example))
    cluster(
        "helm", "upgrade", example, CHART, *example_flags(example), "--values=-", input=json.dumps(EXTRAS)
    )

    manifest = cluster("helm", "get", "manifest", example)
    stored = json.loads(cluster("kubectl", "get", "--filename=-", "--output=json", input=manifest))["items"]
    assert len(stored) == len(render(example, **EXTRAS))
    # KubeRay's CRDs check a template's fields only; the rest is checked when a pod is made from it.
    templates = [template for item in stored for template in pod_templates(item)]
    assert templates
    for template in templates:
        assert "created" in create_pod(cluster, template)


def add_ready_pod(cluster, name, template, owner):
    """As KubeRay and a kubelet would."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    metadata = {**template["metadata"], "name": name, "ownerReferences": [reference]}
    pod = {"apiVersion": "v1", "kind": "Pod", **template, "metadata": metadata}
    cluster("kubectl", "create", "--filename=-", input=json.dumps(pod))
    status = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    cluster("kubectl", "patch", "pod", name, "--subresource=status", "--patch", json.dumps(status))


def evict(cluster, name):
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    cluster("kubectl", "create", f"--raw=/api/v1/namespaces/ai/pods/{name}/eviction", "-f-", input=eviction)


def test_a_drain_takes_one_of_two_ray_replicas_and_spares_the_other(cluster):
    budget = "--set=podDisruptionBudget.enabled=true"
    cluster("helm", "install", "drained", CHART, *example_flags("ray-serve"), budget)
    spec = json.loads(cluster("kubectl", "get", "rayservice", "drained", "-ojson"))["spec"][
        "rayClusterConfig"
    ]
    ray = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "drained"}, "spec": spec}
    owner = json.loads(cluster("kubectl", "create", "--filename=-", "-ojson", input=json.dumps(ray)))
    for name in ("first", "second"):
        add_ready_pod(cluster, name, spec["workerGroupSpecs"][0]["template"], owner)

    def status():
        return json.loads(cluster("kubectl", "get", "pdb", "drained-server", "-ojson"))["status"]

    eventually(lambda: status()["disruptionsAllowed"] == 1)
    evict(cluster, "first")
    with pytest.raises(RuntimeError, match="would violate the pod's disruption budget"):
        evict(cluster, "second")

    # The control: the form of budget that a Deployment gets allows nothing here.
    other_form = json.dumps({"spec": {"minAvailable": None, "maxUnavailable": 1}})
    cluster("kubectl", "patch", "pdb", "drained-server", "--patch", other_form)
    eventually(lambda: "scale subresource" in str(status()))


def test_the_weights_outlast_their_release(cluster):
    install = ["helm", "install", "brief", CHART, *example_flags("cpu"), "--set=cache.createClaim=true"]
    cluster(*install)
    cluster("helm", "uninstall", "brief")
    assert cluster("kubectl", "get", "pvc", "brief", "--output=jsonpath={.metadata.deletionTimestamp}") == ""
    assert "STATUS: deployed" in cluster(*install)


def test_the_server_catches_a_misspelt_field(cluster):
    with pytest.raises(RuntimeError, match="runAsUsr"):
        cluster(
            "helm", "install", "typo", CHART, *example_flags("multi-node"), "--set=securityContext.runAsUsr=1"
        )


def test_the_namespace_refuses_a_pod_that_is_not_hardened(cluster):
    deployment = render("cpu", securityContext={"allowPrivilegeEscalation": True})["Deployment/llm"]
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        create_pod(cluster, pod_templates(deployment)[0])
