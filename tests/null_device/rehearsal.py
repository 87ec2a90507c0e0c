"""Runs one set-up on the null device, in a child process, and keeps its log and its trace."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from null_device import library, workload
from null_device.gpus import GPUS
from null_device.models import MODELS
from null_device.trace import Trace, read_trace

TESTS = Path(__file__).parents[1]
CACHE = TESTS.parent / ".null_device_cache"
TIMEOUT_SECONDS = 1800
MAX_RESIDENT_BYTES = 6 * 2**30

COMMON_FLAGS = (
    "--load-format=dummy",
    # The null device cannot load FlashInfer's kernels.
    "--no-enable-flashinfer-autotune",
    "--gdn-prefill-backend=triton",
    # Attention's scratch space is large beside so small a model, and vLLM leaves too little room for it.
    "--gpu-memory-utilization=0.9",
    f"--max-num-seqs={workload.MAX_BATCH}",
    f"--compilation-config.cudagraph_capture_sizes={list(workload.GRAPH_SIZES)}",
)
POLICY_FLAGS = (
    "--kv-policy=sink",
    f"--kv-sink-tokens={workload.SINK_TOKENS}",
    f"--kv-window={workload.WINDOW}",
    f"--kv-max-sink-tokens={workload.LONG_PIN}",
)


class RehearsalFailed(Exception):
    """The engine stopped. The message is the end of its log."""


@dataclass(frozen=True)
class Rehearsal:
    log_path: Path
    trace_path: Path
    trace: Trace


def rehearse_policy(name, setup, *flags, machine_code=False):
    return _rehearse(name, setup, [*POLICY_FLAGS, *flags], machine_code)


def rehearse_stock(name, setup, *flags):
    """vLLM without the policy, on the same backend, with a context as long as the policy's cache."""
    stock_flags = [f"--attention-backend={setup.backend}", f"--max-model-len={workload.CACHE}"]
    return _rehearse(f"{name}-stock", setup, [*stock_flags, *setup.stock_flags, *flags], machine_code=False)


def run_module(module, gpu_name):
    """The exit status of `python -m module` on the null device."""
    return subprocess.call([sys.executable, "-m", module], env=_environment(gpu_name, machine_code=True))


def _rehearse(name, setup, flags, machine_code):
    folder = CACHE / "rehearsals" / name
    _write_models(folder)
    if setup.media:
        _add_processor(folder / setup.model, setup.media)
    log_path, trace_path = folder / "log", folder / "trace"
    command = [
        sys.executable,
        "-u",
        "-X",
        "faulthandler",
        "-m",
        "null_device.engine",
        f"--trace={trace_path}",
    ]
    command += ["--machine-code"] * machine_code
    command += [f"--media={setup.media}" if setup.media else "--skip-tokenizer-init"]
    command += [f"--model={setup.model}", *COMMON_FLAGS, *setup.flags, *flags]
    environment = _environment(setup.gpu, machine_code)
    with log_path.open("w") as log:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    if _wait_for(process) != 0:
        raise RehearsalFailed(f"{log_path} ends with:\n{log_path.read_text()[-8000:]}")
    return Rehearsal(log_path, trace_path, read_trace(trace_path))


def _wait_for(process):
    """Code that reads back what a kernel should have written gets any number, and may loop or allocate by it.

    SIGABRT leaves a traceback in the log.
    """
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None:
        if process.memory_info().rss > MAX_RESIDENT_BYTES or time.monotonic() > deadline:
            process.send_signal(signal.SIGABRT)
        time.sleep(0.2)
    return process.returncode


def _write_models(folder):
    for name, config in MODELS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config))


def _add_processor(folder, family):
    from support.media_models import FAMILIES, save_processor

    save_processor(family, folder)
    token_ids = {key: value for key, value in FAMILIES[family].config.items() if "_token_" in key}
    (folder / "config.json").write_text(json.dumps(MODELS[folder.name] | token_ids))


def _environment(gpu_name, machine_code):
    gpu, driver = GPUS[gpu_name], library.build(CACHE)
    # Kernels without machine code must never reach a cache that a real GPU reads.
    compiled = CACHE / ("machine-code" if machine_code else "front-end") / gpu_name
    cpu_mode = ("VLLM_SINK_CPU", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")
    return {
        **{name: value for name, value in os.environ.items() if name not in cpu_mode},
        **gpu.environment,
        "PYTHONPATH": os.pathsep.join([str(TESTS.parent), str(TESTS)]),
        "LD_PRELOAD": str(driver),
        "LD_LIBRARY_PATH": str(driver.parent),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
        # CuTe asks a driver of its own.
        "CUTE_DSL_ARCH": f"sm_{gpu.capability}{'a' if gpu.capability >= 90 else ''}",
        "XDG_CACHE_HOME": str(compiled),
        "VLLM_CACHE_ROOT": str(compiled / "vllm"),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor"),
        "FLASHINFER_WORKSPACE_BASE": str(compiled),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
        # The stand-ins live in one process.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        # FlashInfer would download its kernels, or build them with nvcc.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
