"""A real `vllm serve` on a free loopback port, for the length of a `with` block."""

import re
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_sink.tools.errors import UserError
from vllm_sink.tools.processes import lead_group, stop_group, vllm_environment

_ERROR_LINE = re.compile(r"(?:(?:\w(?:Error|Exception)|\berror):|Value error,) (.+?)(?: \[type=.*)?$", re.M)


@dataclass(frozen=True)
class Server:
    url: str
    client: httpx.Client
    process: subprocess.Popen[bytes]
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def metrics(self) -> Counter[str]:
        """Each sample of `/metrics` by name, summed over its labels; 0 for a name that is absent."""
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(self.client.get("/metrics").raise_for_status().text):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return totals


@contextmanager
def serve(model: str, *flags: str, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Runs on a GPU or else in CPU mode. The whole process tree is gone when the block ends."""
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    environment = {**vllm_environment(), **(env or {})}
    headers = {"Authorization": f"Bearer {key}"} if (key := environment.get("VLLM_API_KEY")) else {}
    with (
        tempfile.NamedTemporaryFile(prefix="vllm-sink-", suffix=".log") as log,
        httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as client,
    ):
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=lead_group,
        )
        try:
            server = Server(url, client, process, Path(log.name))
            _wait_until_healthy(server)
            yield server
        finally:
            stop_group(process.pid, partial(_wait_for_exit, process))


def failure_in(log: str) -> str:
    """The error that stopped vLLM, rather than the later ones which only point back to it."""
    errors = [error for error in _ERROR_LINE.findall(log) if "root cause" not in error]
    return errors[-1] if errors else log.strip().rpartition("\n")[2] or "it left no message"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_for_exit(process: subprocess.Popen[bytes], seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def _wait_until_healthy(server: Server) -> None:
    # No deadline: downloading a model can take any time.
    while server.process.poll() is None:
        with suppress(httpx.TransportError):
            if server.client.get("/health", timeout=1).is_success:
                return
        _wait_for_exit(server.process, 0.5)
    raise UserError(f"vllm serve did not start: {failure_in(server.log())}")
