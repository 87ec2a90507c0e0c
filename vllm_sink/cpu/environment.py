"""What must be in the environment before vLLM imports Triton."""

import os


def prepare() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    # Without a GPU driver, vLLM keeps Triton only if the device list is set and empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Ray would otherwise fill that list with its logical GPUs.
    os.environ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    # Lets workers outnumber NUMA nodes, and leaves their threads to the kernel.
    os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
