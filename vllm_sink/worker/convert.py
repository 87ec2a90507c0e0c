"""Turns the attention layers of a loaded model into sink layers."""

import functools
from dataclasses import dataclass

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionBackend, AttentionType
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from vllm_sink.compat.patch import Patch
from vllm_sink.kernels.sink_layer import Sinks
from vllm_sink.policy import PolicyError, SinkPolicy
from vllm_sink.scheduler.block_manager import SinkManager
from vllm_sink.startup.backends import usable_backends
from vllm_sink.worker.attention.latent import latent_backend
from vllm_sink.worker.attention.pinning import Workspace
from vllm_sink.worker.layers import AttentionLayer
from vllm_sink.worker.rope import make_rope_exact

SUPPORTED_KV_CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")


@dataclass(frozen=True)
class Conversion:
    """What the models of one worker, its target and its draft, share."""

    vllm_config: VllmConfig
    policy: SinkPolicy
    pins: torch.Tensor
    workspace: Workspace
    backends: dict[type, type[AttentionBackend]]
    """The sink backend for each stock implementation."""


def convert_model(
    model: torch.nn.Module,
    model_config: ModelConfig,
    conversion: Conversion,
    distances: torch.Tensor | None = None,
) -> None:
    """A draft needs no `distances`, since vLLM places its tokens by their index."""
    vllm_config, policy = conversion.vllm_config, conversion.policy
    rotations = make_rope_exact(model, vllm_config, model_config)
    for layer, is_global in bound_caches(model, model_config, vllm_config).items():
        layer.attn_backend = _sink_backend(layer, conversion)
        if is_global:
            sinks = Sinks(
                conversion.pins,
                policy.max_sink_tokens,
                policy.window,
                policy.trained_length,
                rotations[layer.layer_name],
                distances,
            )
            layer.impl.__class__ = layer.attn_backend.get_impl_cls()
            layer.impl.pin(layer, sinks, conversion.workspace, vllm_config)


def bound_caches(
    model: torch.nn.Module, model_config: ModelConfig, vllm_config: VllmConfig
) -> dict[AttentionLayer, bool]:
    """Global layers get the window and the pin; local and `--kv-full-layers` ones attend as before.

    Returns the layers that slide, each with whether it is global. It needs no weights.
    """
    policy = SinkPolicy.of(vllm_config)
    assert policy is not None
    is_draft, sliding = model_config is not vllm_config.model_config, {}
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, AttentionLayer)
        and getattr(layer, "attn_type", AttentionType.DECODER) == AttentionType.DECODER
    ]
    for layer in layers:
        _check_layer(layer, model_config)
        if not is_draft and _is_kept_whole(layer, policy):
            continue
        if type(layer) is ChunkedLocalAttention:
            # It attends as before, within its chunk, which a window of that size always holds.
            chunk = layer.attention_chunk_size
            layer.get_kv_cache_config = functools.partial(_layer_config, layer, chunk, None)
        else:
            sliding[layer] = policy.is_global(layer.sliding_window, vllm_config.cache_config.sliding_window)
            if sliding[layer]:
                layer.sliding_window = policy.window
            pin = policy.sink_tokens if sliding[layer] else None
            layer.get_kv_cache_config = functools.partial(_layer_config, layer, layer.sliding_window, pin)
    return sliding


def _check_layer(layer: AttentionLayer, model_config: ModelConfig) -> None:
    is_plain_latent = type(layer) is MLAAttention and not layer.use_sparse and layer.sliding_window is None
    has_plain_cache = type(layer).get_kv_cache_config is Attention.get_kv_cache_config
    if not (has_plain_cache or is_plain_latent or type(layer) is ChunkedLocalAttention):
        raise PolicyError(
            f"{layer.layer_name} is a {type(layer).__name__}, whose KV cache the sink policy cannot manage. "
            "Serve this model without --kv-policy sink."
        )
    if _has_unknown_bias(layer.impl, model_config) or getattr(layer.impl, "chunk_lookback", -1) >= 0:
        raise PolicyError(
            f"{layer.layer_name} biases or masks its scores by position in a way that the sink kernel does "
            "not. Serve this model without --kv-policy sink."
        )
    if model_config.is_mm_prefix_lm and getattr(layer, "doc_range_segments", False):
        raise PolicyError(
            f"{layer.layer_name} splits a request at its images, which the sink kernel does not. Add "
            "--language-model-only, or serve this model without --kv-policy sink."
        )
    if layer.kv_cache_dtype not in SUPPORTED_KV_CACHE_DTYPES:
        raise PolicyError(
            f"The sink policy cannot read a {layer.kv_cache_dtype} KV cache. "
            f"Set --kv-cache-dtype to one of {', '.join(SUPPORTED_KV_CACHE_DTYPES)}."
        )


def _has_unknown_bias(impl: object, model_config: ModelConfig) -> bool:
    """The sink kernel knows plain ALiBi, as Triton attention counts it."""
    if getattr(impl, "alibi_slopes", None) is None:
        return False
    is_plain = model_config.uses_alibi and not getattr(impl, "use_alibi_sqrt", False)
    return not is_plain or isinstance(impl, FlashAttentionImpl)


def _is_kept_whole(layer: AttentionLayer, policy: SinkPolicy) -> bool:
    if not policy.full_layers:
        return False
    # A layer that reads another's cache can see only what that one keeps.
    index = extract_layer_index(layer.kv_sharing_target_layer_name or layer.layer_name)
    own_window = getattr(layer, "attention_chunk_size", layer.sliding_window)
    if index in policy.full_layers and (own_window or policy.trained_length) < policy.trained_length:
        raise PolicyError(
            f"--kv-full-layers names layer {index}, which the model limits to a window of "
            f"{own_window} tokens. Name global layers only."
        )
    return index in policy.full_layers


def _sink_backend(layer: AttentionLayer, conversion: Conversion) -> type[AttentionBackend]:
    if type(layer.impl) in conversion.backends:
        return conversion.backends[type(layer.impl)]
    names = [backend.name for backend in usable_backends(conversion.vllm_config.model_config)]
    if isinstance(layer, MLAAttention) and layer.attn_backend.get_name() in names:
        return latent_backend(layer.attn_backend)
    raise PolicyError(
        f"{layer.layer_name} runs on {type(layer.impl).__name__}, which would ignore the pinned tokens. "
        f"The sink policy needs --attention-backend {' or '.join(names)}."
    )


def _layer_config(
    layer: AttentionLayer, window: int, sink_tokens: int | None, vllm_config: VllmConfig
) -> KVCacheLayerConfig:
    spec = type(layer).get_kv_cache_config(layer, vllm_config).spec
    return SinkManager.layer_config(spec, sliding_window=window, sink_tokens=sink_tokens)


PATCH = Patch(
    reason="Whether a layer is global, and how it rotates, is known only once the model has built its "
    "layers.",
    retire_when="A plugin can choose a loaded layer's backend and KV cache manager.",
    is_required=True,
    changes=(
        "vllm.model_executor.layers.attention.attention:Attention.__init__",
        "vllm.model_executor.layers.attention.attention:Attention.get_kv_cache_config",
        "vllm.model_executor.layers.attention.chunked_local_attention:ChunkedLocalAttention",
        "vllm.model_executor.layers.attention.mla_attention:MLAAttention.__init__",
        "vllm.model_executor.layers.attention.mla_attention:MLAAttention.get_kv_cache_config",
    ),
)
