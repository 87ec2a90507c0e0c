"""A real Kubernetes API server, with no nodes and only the controllers that a test names."""

import os
from contextlib import ExitStack, contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from ops.programs import eventually, get, program, run, running
from support.server import free_port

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


@contextmanager
def api_server(folder, controllers=()):
    """Yields what runs helm or kubectl as its administrator, in the namespace `ai`."""
    port, etcd_url = free_port(), f"http://127.0.0.1:{free_port()}"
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
        ):
            client("kubectl", *command.split())
        if controllers:
            flags = [f"--kubeconfig={env['KUBECONFIG']}", f"--controllers={','.join(controllers)}"]
            command = [program("kube-controller-manager"), *flags, "--leader-elect=false", "--secure-port=0"]
            stack.enter_context(running(command, folder / "controllers.log"))
        yield client
