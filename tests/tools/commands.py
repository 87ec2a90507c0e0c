"""Runs `vllm-sink` in a child of the process that has vLLM imported."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.children import Child

TIMEOUT_SECONDS = 900
EXACT_AND_SMALL = ("--dtype", "float32", "--", "--kv-cache-memory-bytes", 2**24)
# It repeats itself, so that attention has something to copy.
STORY = "The ferry left at dawn. Nobody on the quay waved, and the ferry came back at dusk.\n" * 2 + (
    "Über dem Fluss lag Nebel; 河の上に霧があった。 By noon the quay was empty, and the gulls had left.\n"
)


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def refusal(self):
        assert self.status not in (0, None)
        assert self.stdout == ""
        (line,) = self.stderr.splitlines()
        return line


def _main(argv, folder, constants):
    from importlib import import_module

    from vllm_sink.tools.cli import main

    for name, value in constants.items():
        module, _, constant = name.rpartition(".")
        setattr(import_module(f"vllm_sink.tools.{module}"), constant, value)
    os.chdir(folder)
    with open("stdout", "w") as stdout:
        os.dup2(stdout.fileno(), 1)
    sys.exit(main(argv))


def run_command(*argv, constants=None, env=None):
    """`constants` replaces module constants, by their names below `vllm_sink.tools`."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"HF_HUB_OFFLINE": "1", "COLUMNS": "120", **(env or {})}
        child = Child(_main, list(map(str, argv)), folder, constants or {}, env=env)
        try:
            child.process.join(TIMEOUT_SECONDS)
            return Outcome(child.process.exitcode, Path(folder, "stdout").read_text(), child.log)
        finally:
            child.stop()


def write_story(folder):
    path = folder / "story.txt"
    path.write_text(STORY, encoding="utf-8")
    return path
