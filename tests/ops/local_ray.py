"""A real Ray on this machine, shut in a network namespace of its own.

Whatever its settings say, Ray asks cloud metadata addresses who it is, unless ~/ray_bootstrap_config.yaml
exists, and some of its listeners bind every address. In the namespace there is only loopback.
"""

import ctypes
import json
import os
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import psutil
import pytest
from ops.programs import eventually, run, running

CLONE_NEWNET = 0x40000000
OWN_NAMESPACE = "/proc/thread-self/ns/net"


@dataclass
class LocalRay:
    process: Popen
    env: dict
    log_path: Path
    status_path: Path

    def status(self):
        return json.loads(self.status_path.read_text()) if self.status_path.exists() else {}


def processes_in_namespace():
    namespace = os.readlink(OWN_NAMESPACE)
    assert namespace != os.readlink(f"/proc/{os.getppid()}/ns/net")
    for process in psutil.process_iter():
        with suppress(OSError):
            if process.pid != os.getpid() and os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                yield process


@contextmanager
def network_namespace():
    """Moves this thread, and so all that it starts. What is left running there is killed at the end."""
    libc = ctypes.CDLL(None)
    with open(OWN_NAMESPACE) as outside:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip("Ray is started only in a network namespace of its own, and creating one needs root")
        try:
            run("ip", "link", "set", "lo", "up")
            yield
        finally:
            for process in processes_in_namespace():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


@contextmanager
def local_ray(folder, pod_env, serve_config=None):
    """One node that claims two GPUs, in CPU mode, with token authentication on as KubeRay sets it."""
    pytest.importorskip("ray", reason="needs vllm-sink[ray]")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / "serve.json").write_text(json.dumps(serve_config))
    env = {
        **os.environ,
        **{name: value.replace("/cache/", f"{folder}/") for name, value in pod_env.items()},
        "HOME": str(folder),
        "VLLM_SINK_CPU": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        # Below `uv run`, Ray would install a new environment for its workers.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_metrics_report_interval_ms": "3000",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "test-token",
    }
    # CPU mode has emptied it in this process, and Ray would hold its two GPUs against it.
    env.pop("CUDA_VISIBLE_DEVICES", None)
    # Ray's socket paths would be too long under pytest's folders.
    with network_namespace(), tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as temp:
        command = [sys.executable, "-P", Path(__file__).with_name("ray_head.py"), folder, temp]
        with running(command, folder / "ray.log", env) as process:
            ray = LocalRay(process, env, folder / "ray.log", folder / "status.json")
            ray.env["RAY_ADDRESS"] = eventually(ray.status, process)["address"]
            yield ray


def ray_actors(name):
    """The processes of this Ray's actors whose title holds `name`."""
    found = []
    for process in processes_in_namespace():
        with suppress(psutil.NoSuchProcess):
            if name in " ".join(process.cmdline()):
                found.append(process)
    return found
