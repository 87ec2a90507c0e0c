"""Runs the outside programs that the deployment tests need, on loopback."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from vllm_sink.tools import processes

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def program(name):
    path = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return path or pytest.skip(f"{name} is not installed; .ci/install-tools installs it")


def run(name, *args, **options):
    """The program's output. A failure raises with what it printed."""
    done = subprocess.run([program(name), *map(str, args)], capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextmanager
def running(command, log, env=None):
    with open(log, "w") as output, processes.running(list(map(str, command)), output, env) as process:
        try:
            yield process
        except Exception as error:
            error.add_note(f"End of {log}:\n{Path(log).read_text(errors='replace')[-4000:]}")
            raise


def eventually(condition, process=None, seconds=300):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert process is None or process.poll() is None, f"{process.args[0]} exited"
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.25)
    raise TimeoutError(f"{condition} did not come true")


def get(url, **options):
    return httpx.get(url, trust_env=False, timeout=60, **options)
