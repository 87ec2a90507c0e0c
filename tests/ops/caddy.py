"""The chart's Caddyfile on a real Caddy. A hosts file of its own stands in for the cluster's DNS."""

from contextlib import contextmanager

import httpx
import pytest
from ops.chart import container_of
from ops.programs import eventually, program, run, running

UNSHARE = ["unshare", "--map-root-user", "--mount"]


@contextmanager
def caddy(folder, objects, address, replicas):
    """Yields a client of the router at `address`, once that passes its pod's probe."""
    try:
        run(*UNSHARE, "true")
    except RuntimeError:
        pytest.skip("this user may not create a mount namespace")
    container = container_of(objects["Deployment/llm-router"])
    hosts, config = folder / f"{address}.hosts", folder / f"Caddyfile.{address}"
    hosts.write_text("".join(f"{replica} llm-replicas.ai.svc\n" for replica in replicas))
    caddyfile = objects["ConfigMap/llm-router"]["data"]["Caddyfile"]
    config.write_text(caddyfile.replace("{", f"{{\n\tdefault_bind {address}", 1))
    command = [*UNSHARE, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    command += [program("caddy"), "run", "--adapter=caddyfile", "--config", config]
    env = {"HOME": str(folder), "PATH": "/usr/bin:/bin", "GODEBUG": "netdns=go"}
    url = f"http://{address}:{container['ports'][0]['containerPort']}"
    with (
        running(command, folder / f"{address}.log", env) as process,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        eventually(lambda: client.get(container["readinessProbe"]["httpGet"]["path"]).is_success, process)
        yield client
