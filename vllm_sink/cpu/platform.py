"""vLLM's CPU platform without its compiled kernels, and with the engine defaults of a GPU."""

import functools
import os
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_sink.compat import index
from vllm_sink.cpu_mode import CPU_MODE_VARIABLE, SHARE_NUMA_VARIABLE, START_METHOD_VARIABLE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_KV_CACHE_BYTES = 2 * 2**30


def is_compiled() -> bool:
    """Whether the model that is being loaded will go through torch.compile."""
    from vllm.config import CompilationMode, get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return config is not None and config.compilation_config.mode != CompilationMode.NONE


class TorchCpuPlatform(CpuPlatform):
    # The resource that Ray places workers by; a CPU cluster declares logical ones.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        """The official wheel has none for a CPU."""

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Only torch.compile needs attention to be an operator; a direct call is quicker."""
        return is_compiled()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **kwargs: Any) -> str:
        """PyTorch stands in for every backend but Triton's, which can be interpreted."""
        if attn_selector_config.use_mla:
            if attn_selector_config.use_sparse or attn_selector_config.kv_cache_dtype not in (None, "auto"):
                raise ValueError("CPU mode runs only dense latent attention, with --kv-cache-dtype auto.")
            return "vllm_sink.cpu.latent_attention.TorchLatentBackend"
        if selected_backend is None or selected_backend.name != "TRITON_ATTN":
            return "vllm_sink.cpu.attention.TorchPagedBackend"
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        )
        if attn_selector_config.dtype == torch.bfloat16:
            reasons.append("Triton's interpreter lacks bfloat16, so pass --dtype float32 or float16")
        if reasons:
            raise ValueError(f"CPU mode cannot run TRITON_ATTN here. Reason: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from vllm import envs

        from vllm_sink.compat.install import install

        # vLLM warns of VLLM_ variables that it does not know.
        for name in (CPU_MODE_VARIABLE, SHARE_NUMA_VARIABLE):
            envs.environment_variables[name] = functools.partial(os.getenv, name)
        install(index.CPU_ARGUMENTS)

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
        # On Arm it would turn on activations that need the missing kernels.
        custom_ops = list(vllm_config.compilation_config.custom_ops)
        start_method = os.environ[START_METHOD_VARIABLE]
        # With latent attention it would turn off chunked prefill and the prefix cache.
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        chunking = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
        prefix_caching = cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        if vllm_config.model_config and vllm_config.model_config.use_mla:
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunking
            cache.enable_prefix_caching = prefix_caching
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.scheduler_config.async_scheduling = async_scheduling
        vllm_config.compilation_config.custom_ops = custom_ops
        os.environ[START_METHOD_VARIABLE] = start_method
        if (model := vllm_config.model_config) and model.is_mm_prefix_lm:
            # As on a GPU: tokens that see each other must be computed in one step.
            vllm_config.scheduler_config.disable_chunked_mm_input = True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Take the block size of a GPU, not the 128 tokens of the CPU kernels."""
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from vllm_sink.compat.install import install

        install(index.CPU_KERNELS)
