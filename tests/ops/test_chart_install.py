"""Helm 4 installs the chart into a real API server, which finds what lint and dry runs miss."""

import json
import os
from contextlib import ExitStack

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from ops.chart import CHART, EXAMPLES, example_flags, pod_templates, render
from ops.programs import eventually, get, program, run, running
from support.server import free_port
from support.shared import shared_file

pytestmark = pytest.mark.slow

TOKEN = "test-admin"


def etcd_command(folder, url):
    peer = f"http://127.0.0.1:{free_port()}"
    return [
        program("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]


def apiserver_command(folder, etcd_url, port):
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "key").write_bytes(key)
    (folder / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    return [
        program("kube-apiserver"),
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        f"--cert-dir={folder / 'certs'}",
        f"--token-auth-file={folder / 'tokens'}",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        f"--service-account-key-file={folder / 'key'}",
        f"--service-account-signing-key-file={folder / 'key'}",
    ]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs helm or kubectl in a namespace that enforces the restricted pod-security profile."""
    crds = shared_file("crds")
    folder, port, etcd_url = (
        tmp_path_factory.mktemp("cluster"),
        free_port(),
        f"http://127.0.0.1:{free_port()}",
    )
    url = f"https://127.0.0.1:{port}"
    env = {**os.environ, "KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def client(*args, **options):
        return run(*args, env=env, **options)

    with ExitStack() as stack:
        stack.enter_context(running(etcd_command(folder, etcd_url), folder / "etcd.log"))
        server = stack.enter_context(running(apiserver_command(folder, etcd_url, port), folder / "api.log"))
        admin = {"Authorization": f"Bearer {TOKEN}"}
        eventually(lambda: get(f"{url}/readyz", headers=admin, verify=False).is_success, server)
        for command in (
            f"config set-cluster test --server={url} --insecure-skip-tls-verify",
            f"config set-credentials admin --token={TOKEN}",
            "config set-context test --cluster=test --user=admin --namespace=ai",
            "config use-context test",
            "create namespace ai",
            "label namespace ai pod-security.kubernetes.io/enforce=restricted",
        ):
            client("kubectl", *command.split())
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
    cluster("helm", "upgrade", example, CHART, *example_flags(example), "--set=policy.sinkTokens=32")

    manifest = cluster("helm", "get", "manifest", example)
    stored = json.loads(cluster("kubectl", "get", "--filename=-", "--output=json", input=manifest))["items"]
    assert len(stored) == len(render(example))
    # KubeRay's CRDs check a template's fields only; the rest is checked when a pod is made from it.
    templates = [template for item in stored for template in pod_templates(item)]
    assert templates
    for template in templates:
        assert "created" in create_pod(cluster, template)


def test_the_server_catches_a_misspelt_field(cluster):
    with pytest.raises(RuntimeError, match="runAsUsr"):
        cluster(
            "helm", "install", "typo", CHART, *example_flags("multi-node"), "--set=securityContext.runAsUsr=1"
        )


def test_the_namespace_refuses_a_pod_that_is_not_hardened(cluster):
    deployment = render("cpu", securityContext={"allowPrivilegeEscalation": True})["Deployment/llm"]
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        create_pod(cluster, pod_templates(deployment)[0])
