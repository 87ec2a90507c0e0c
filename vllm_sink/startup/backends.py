"""The attention backends that the policy extends, for each kind of model."""

from vllm.config import ModelConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_sink.cpu_mode import is_cpu_mode
from vllm_sink.startup.model_support import has_narrow_values


def usable_backends(model_config: ModelConfig) -> list[AttentionBackendEnum]:
    """In order of preference."""
    if model_config.use_mla:
        names = ["FLASH_ATTN_MLA", "CUTLASS_MLA", "TRITON_MLA"]
    elif has_narrow_values(model_config):
        # The model chooses, and replaces either of the last two with one of the first two.
        names = ["FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV", "FLASH_ATTN", "TRITON_ATTN"]
    elif (model_config.uses_alibi and not is_cpu_mode()) or current_platform.is_rocm():
        # FlashAttention's kernels count ALiBi from different places, which shifts their log-sum-exp. On AMD
        # GPUs vLLM has no paged FlashAttention.
        names = ["TRITON_ATTN"]
    else:
        names = ["FLASH_ATTN", "TRITON_ATTN"]
    return [AttentionBackendEnum[name] for name in names]
