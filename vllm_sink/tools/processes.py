"""What every vLLM child process of these tools needs: a device, and a sure end."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

from vllm_sink.cpu_mode import CPU_MODE_VARIABLE, is_cpu_mode

GRACE_SECONDS = 10
_PR_SET_PDEATHSIG = 1


@cache
def has_gpu() -> bool:
    """False also where the user asked for CPU mode."""
    if is_cpu_mode():
        return False
    import torch

    return torch.cuda.device_count() > 0


def vllm_environment() -> dict[str, str]:
    """This process's environment, with CPU mode on if there is no GPU."""
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return {**defaults, **os.environ, **({} if has_gpu() else {CPU_MODE_VARIABLE: "1"})}


def lead_group() -> None:
    """Call in a child: it leads a new process group, and gets SIGTERM even if its parent is killed."""
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def stop_group(leader: int, wait: Callable[[float], object]) -> None:
    """Ask the leader to stop, then kill what is left of its group. A second Ctrl-C cuts the wait short."""
    try:
        with suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGTERM)
        wait(GRACE_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
        wait(GRACE_SECONDS)


@contextmanager
def running(
    command: Sequence[str], log: IO[Any], env: Mapping[str, str] | None
) -> Iterator[subprocess.Popen[bytes]]:
    """A program that ends with the block, and its children with it."""
    process = subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=lead_group
    )

    def wait(seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)

    try:
        yield process
    finally:
        stop_group(process.pid, wait)
