"""What the kernels need once they are compiled for each GPU, which takes no GPU."""

import json
import os
import subprocess
import sys

import pytest
from support.compile_ahead import SHAPES

# sm_80's code also runs on sm_86, which has as little as sm_89.
SHARED_KIB = {"75": 64, "80": 99, "89": 99, "90": 227, "100": 227, "gfx942": 64}
WITHOUT_FP8 = ("75", "80", "gfx942")


def check(architecture, shapes):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "support.compile_ahead", architecture, *shapes]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = json.loads(result.stdout)
    attending = [kernel for kernel in kernels if kernel["kernel"] == "attend_to_sinks_kernel"]
    assert {kernel["shape"] for kernel in attending} == set(shapes)
    assert len({kernel["kernel"] for kernel in kernels}) == 4
    assert [kernel for kernel in kernels if kernel["shared"] > 1024 * SHARED_KIB[architecture]] == []
    if architecture not in ("75", "gfx942"):
        assert [kernel for kernel in kernels if kernel["stack"]] == []
        assert [kernel for kernel in attending if kernel["buffers"] < 2] == []


def test_llama_fits_an_h100_without_spills_and_with_two_buffers():
    check("90", ["llama"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=[pytest.mark.extra] * (name in ("75", "89"))) for name in SHARED_KIB],
)
def test_every_shape_fits(architecture):
    check(architecture, [shape for shape in SHAPES if shape != "fp8" or architecture not in WITHOUT_FP8])


@pytest.mark.slow
def test_given_distances_and_latents_fit_an_h100():
    check("90", ["given-distances", "latent", "expanded-latent"])
