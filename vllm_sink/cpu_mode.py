"""The switch for CPU mode, and what must be in the environment before vLLM imports Triton."""

import os

CPU_MODE_VARIABLE = "VLLM_SINK_CPU"
SHARE_NUMA_VARIABLE = "VLLM_CPU_SIM_MULTI_NUMA"
START_METHOD_VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"


def is_cpu_mode() -> bool:
    """Opt-in, so that a GPU node with a broken driver fails instead of crawling."""
    return os.getenv(CPU_MODE_VARIABLE) == "1"


def prepare() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    # Without a GPU driver, vLLM keeps Triton only if the device list is set and empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Ray would otherwise fill that list with its logical GPUs.
    os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    # Its presence lets workers outnumber NUMA nodes; any other value would insist on binding their threads.
    os.environ.setdefault(SHARE_NUMA_VARIABLE, "0")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # `vllm serve` spawns for the sake of CUDA, and each process then imports vLLM anew.
    os.environ.setdefault(START_METHOD_VARIABLE, "fork")
