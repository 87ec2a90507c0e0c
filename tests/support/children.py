"""Child processes forked from one that has vLLM imported."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from support.devices import leave_cpu_mode

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["support.preload"])


def _run(log_path, environment, on_gpu, target, args):
    os.setsid()
    if on_gpu:
        leave_cpu_mode()
    os.environ.update(environment)
    with open(log_path, "a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    target(*args)


class Child:
    """Runs `target(*args)` in its own process group, with its output in `log`."""

    def __init__(self, target, *args, env=None, on_gpu=False):
        self._log_file = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.log_path = Path(self._log_file.name)
        # The fork server has imported vLLM in CPU mode.
        context = multiprocessing.get_context("spawn") if on_gpu else CONTEXT
        self.process = context.Process(
            target=_run, args=(self._log_file.name, env or {}, on_gpu, target, args)
        )
        self.process.start()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
