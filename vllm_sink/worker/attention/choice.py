"""Chooses each layer's attention backend while the model loads, when its heads and features are known."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

from vllm_sink.compat.patch import Patch
from vllm_sink.policy import PolicyError
from vllm_sink.startup.backends import usable_backends
from vllm_sink.worker.overriding import overriding

logger = init_logger("vllm.sink")


@contextmanager
def choosing_backends(config: VllmConfig) -> Iterator[None]:
    # Layers that ask the platform have values as wide as their keys.
    usable = [backend for backend in usable_backends(config.model_config) if "DIFFKV" not in backend.name]
    choose = functools.partial(_choose, current_platform.get_attn_backend_cls, usable)
    with overriding(current_platform, "get_attn_backend_cls", choose):
        yield


def _choose(
    validate: Callable[..., str],
    usable: list[AttentionBackendEnum],
    selected: AttentionBackendEnum | None,
    **layer: Any,
) -> str:
    refusals = []
    for backend in usable if selected is None else [selected]:
        try:
            path = validate(backend, **layer)
            if backend == AttentionBackendEnum.FLASH_ATTN:
                _check_flash_attention(layer["attn_selector_config"])
        except ValueError as error:
            refusals.append(f"{backend.name}: {str(error).rpartition('Reason: ')[2]}")
            continue
        if refusals:
            logger.info_once("KV policy sink attends on %s, and not on %s.", backend.name, refusals[0])
        return path
    text_only = "add --language-model-only, " if layer["attn_selector_config"].use_mm_prefix else ""
    raise PolicyError(
        f"--kv-policy sink has no attention backend for this model on this device. {'; '.join(refusals)}. "
        f"Change --attention-backend, --dtype or --kv-cache-dtype, {text_only}or drop --kv-policy sink."
    )


def _check_flash_attention(layer: AttentionSelectorConfig) -> None:
    """vLLM accepts these set-ups, and its first forward pass then fails."""
    has_fp8_cache = (layer.kv_cache_dtype or "").startswith("fp8")
    version = get_flash_attn_version(
        head_size=layer.head_size, has_sinks=layer.has_sink, fp8_kv_cache=has_fp8_cache
    )
    if version == 2 and layer.head_size > 256:
        raise ValueError(f"heads of {layer.head_size} channels fall to FlashAttention 2, which ends at 256")
    writes_float16_from_fp8 = version == 4 and current_platform.is_device_capability_family(90)
    if has_fp8_cache and layer.dtype == torch.float16 and not writes_float16_from_fp8:
        raise ValueError(f"with an fp8 KV cache, FlashAttention {version} on this GPU needs --dtype bfloat16")


PATCH = Patch(
    reason="vLLM's own order of preference includes backends that would ignore the pinned tokens.",
    retire_when="A plugin can limit the backends that vLLM chooses from.",
    is_required=True,
    changes=(
        "vllm.platforms.interface:Platform.get_attn_backend_cls",
        "vllm.platforms.cuda:CudaPlatformBase.get_attn_backend_cls",
    ),
)
