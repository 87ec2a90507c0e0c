"""The suite runs in CPU mode; tests marked `gpu` start children that leave it."""

import functools
import os
import shutil
import subprocess

_VISIBLE_DEVICES = "SINK_TESTS_VISIBLE_DEVICES"


def enter_cpu_mode():
    # CPU mode hides the GPUs, so remember which ones were visible.
    os.environ.setdefault(_VISIBLE_DEVICES, os.getenv("CUDA_VISIBLE_DEVICES", "0"))
    os.environ.update(VLLM_SINK_CPU="1", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def leave_cpu_mode():
    del os.environ["VLLM_SINK_CPU"], os.environ["TRITON_INTERPRET"]
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[_VISIBLE_DEVICES]


@functools.cache
def has_gpu():
    is_listed = (
        shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    )
    return bool(is_listed and is_listed.startswith(b"GPU") and os.environ[_VISIBLE_DEVICES])


def gpu_generation():
    """The compute capability: 8.0 for an A100, 9.0 for an H100."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return float(subprocess.check_output(query).split()[0])
