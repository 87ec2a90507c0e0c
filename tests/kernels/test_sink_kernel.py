import os
import subprocess
import sys

import pytest
from support.merge_case import CASES, check

from vllm_sink.kernels.sink_attention import merge_sinks


@pytest.mark.parametrize("name", CASES)
def test_the_interpreted_kernel_matches_float64(name):
    check(CASES[name], merge_sinks)


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_the_kernels_compile_without_a_gpu(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_ahead", str(architecture)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "merge_sinks_kernel" in result.stdout
    assert "gather_live_columns_kernel" in result.stdout
