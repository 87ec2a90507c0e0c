"""The plugin as users install it: outside the checkout, beside an existing vLLM."""

import json
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from support.tiny import tiny_model

ROOT = Path(__file__).parents[1]
PROGRAM = """
import json, sys, vllm_sink
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

args = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(sys.argv[1:])
config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
print(json.dumps([vllm_sink.__file__, config.parallel_config.worker_cls]))
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_flag_works_from_an_installed_copy(source, tmp_path):
    uv = os.getenv("UV") or shutil.which("uv")
    if not uv or not (ROOT / ".git").exists():
        pytest.skip("needs uv and a git checkout")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(uv, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    target = tmp_path / "site"
    run(uv, "pip", "install", "--no-deps", "--python", sys.executable, "--target", target, requirement)

    # Without `site`, the checkout's editable install is not on the path.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])}
    flags = ("--model", tiny_model(), "--kv-policy", "sink")
    output = run(sys.executable, "-S", "-c", PROGRAM, *flags, cwd=tmp_path, env=environment)
    location, worker = json.loads(output.splitlines()[-1])
    assert Path(location).is_relative_to(target)
    assert worker == "vllm_sink.cpu.worker.SinkCpuWorker"
