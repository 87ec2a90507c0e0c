"""vLLM's CPU platform without its compiled kernels, and with the engine defaults of a GPU."""

import functools
import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform

from vllm_sink.cpu.environment import CPU_MODE_VARIABLE, SHARE_NUMA_VARIABLE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_KV_CACHE_BYTES = 2 * 2**30
START_METHOD_VARIABLE = "VLLM_WORKER_MULTIPROC_METHOD"


class TorchCpuPlatform(CpuPlatform):
    # The resource that Ray places workers by; a CPU cluster declares logical ones.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        """The official wheel has none for a CPU."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "vllm_sink.cpu.attention.TorchPagedBackend"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm import envs

        from vllm_sink.cpu import batch_defaults

        # vLLM warns of VLLM_ variables that it does not know.
        for name in (CPU_MODE_VARIABLE, SHARE_NUMA_VARIABLE):
            envs.environment_variables[name] = functools.partial(os.getenv, name)
        batch_defaults.install()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode
        from vllm.config.utils import is_runtime_default

        compilation = vllm_config.compilation_config
        if is_runtime_default(compilation.mode):
            compilation.mode = CompilationMode.NONE
        # The CPU forms of custom ops call the missing kernels; their PyTorch forms do not.
        compilation.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = DEFAULT_KV_CACHE_BYTES
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "vllm_sink.cpu.worker.TorchCpuWorker"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Keep what the stock platform changes for the sake of OpenMP kernels that we do not run."""
        executor = vllm_config.parallel_config.distributed_executor_backend
        async_scheduling = vllm_config.scheduler_config.async_scheduling
        start_method = os.getenv(START_METHOD_VARIABLE, "fork")
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.scheduler_config.async_scheduling = async_scheduling
        os.environ[START_METHOD_VARIABLE] = start_method

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Take the block size of a GPU, not the 128 tokens of the CPU kernels."""
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm_sink.cpu import interpreter, sampler_kernels, staged_writes

        interpreter.install()
        sampler_kernels.install()
        staged_writes.install()
