"""A real `vllm serve` on a free loopback port, for the length of a `with` block."""

import math
import os
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_sink.tools.errors import UserError
from vllm_sink.tools.processes import running, vllm_environment

_ERROR_LINE = re.compile(r"(?:(?:\w(?:Error|Exception)|\berror):|Value error,) (.+?)(?: \[type=.*)?$", re.M)


class ServerExited(UserError):
    """It stopped during start-up. The message has the cause, and a note has the whole log."""


@dataclass(frozen=True)
class Process:
    pid: int
    is_alive: Callable[[], bool]
    log_path: Path


Launcher = Callable[[list[str], Mapping[str, str]], AbstractContextManager[Process]]


@dataclass(frozen=True)
class Server:
    url: str
    client: httpx.Client
    process: Process

    def log(self) -> str:
        return self.process.log_path.read_text(errors="replace")

    def metrics(self) -> Counter[str]:
        """Each sample of `/metrics` by name, summed over its labels; 0 for a name that is absent."""
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(self.client.get("/metrics").raise_for_status().text):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return totals


@contextmanager
def launch_program(program: Sequence[str], arguments: list[str], env: Mapping[str, str]) -> Iterator[Process]:
    """vLLM runs on a GPU or else in CPU mode."""
    command = [*program, *arguments]
    with (
        tempfile.NamedTemporaryFile(prefix="vllm-sink-", suffix=".log") as log,
        running(command, log, {**vllm_environment(), **env}) as process,
    ):
        yield Process(process.pid, lambda: process.poll() is None, Path(log.name))


_launch_vllm = partial(launch_program, [sys.executable, "-m", "vllm_sink.tools.importing"])


def serve(
    model: str,
    *flags: str,
    env: Mapping[str, str] | None = None,
    launch: Launcher = _launch_vllm,
    start_seconds: float = math.inf,
) -> AbstractContextManager[Server]:
    """Downloading a model can take any time."""
    return serving("vllm serve", launch, ["serve", model, *flags], env or {}, start_seconds)


@contextmanager
def serving(
    name: str, launch: Launcher, arguments: list[str], env: Mapping[str, str], start_seconds: float = math.inf
) -> Iterator[Server]:
    """Any server with `--host`, `--port` and `/health`. Its process tree is gone when the block ends."""
    headers = {"Authorization": f"Bearer {key}"} if (key := {**os.environ, **env}.get("VLLM_API_KEY")) else {}
    with (
        reserved_port() as port,
        launch([*arguments, "--host", "127.0.0.1", "--port", str(port)], env) as process,
        httpx.Client(headers=headers, timeout=None, trust_env=False) as client,
    ):
        client.base_url = url = f"http://127.0.0.1:{port}"
        server = Server(url, client, process)
        _wait_until_healthy(name, server, time.monotonic() + start_seconds)
        yield server


def failure_in(log: str) -> str:
    """The error that stopped vLLM, rather than the later ones which only point back to it."""
    errors = [error for error in _ERROR_LINE.findall(log) if "root cause" not in error]
    return errors[-1] if errors else log.strip().rpartition("\n")[2] or "it left no message"


@contextmanager
def reserved_port() -> Iterator[int]:
    """vLLM takes seconds to bind it. It may, since this socket never listens; no one else is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def _wait_until_healthy(name: str, server: Server, deadline: float) -> None:
    while server.process.is_alive():
        with suppress(httpx.TransportError):
            if server.client.get("/health", timeout=2).is_success:
                return
        if time.monotonic() > deadline:
            raise TimeoutError(server.log())
        time.sleep(0.2)
    error = ServerExited(f"{name} did not start: {failure_in(server.log())}")
    error.add_note(server.log())
    raise error
