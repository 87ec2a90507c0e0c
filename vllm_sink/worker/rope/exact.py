"""Replaces a loaded model's RoPE modules, then learns from its behaviour how each layer rotates."""

from dataclasses import replace

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase

from vllm_sink.kernels.rotation import Rotation
from vllm_sink.policy import SinkPolicy
from vllm_sink.startup.model_support import refusal
from vllm_sink.worker.layers import AttentionLayer
from vllm_sink.worker.rope.fit import best_fit, candidate_rotations
from vllm_sink.worker.rope.fused_qwen import adapt_fused_kernel
from vllm_sink.worker.rope.native import TABLE_ROPES, ExactNativeRope
from vllm_sink.worker.rope.probe import Probe, probe_positions
from vllm_sink.worker.rope.spectrum import ExactCosSin, UnsupportedRope
from vllm_sink.worker.rope.transformers import ExactTransformersRope, is_transformers_rope

# The largest relative error that rounding explains. A wrong rotation is off by about 1.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}


def make_rope_exact(
    model: nn.Module, vllm_config: VllmConfig, model_config: ModelConfig
) -> dict[str, Rotation]:
    """Returns the rotation of each attention layer of this rank, by layer name, on the model's device.

    Call it once the weights are loaded, and before the model is compiled.
    """
    policy = SinkPolicy.of(vllm_config)
    assert policy is not None
    check_modules(model, model_config)
    layers = [module for module in model.modules() if isinstance(module, AttentionLayer)]
    try:
        # LongRoPE and dynamic scaling choose frequencies by the longest distance that the model sees.
        length = policy.stream_limit if policy.full_layers else policy.cache
        _replace_ropes(model, length, vllm_config.device_config.device, model_config)
        return _learn_rotations(Probe(model, vllm_config, model_config), layers, policy.stream_limit)
    except UnsupportedRope as error:
        raise refusal(model_config, str(error)) from None


def check_modules(model: nn.Module, model_config: ModelConfig) -> None:
    """Refuse what the classes of a model's modules show. It needs no weights."""
    for module in model.modules():
        if isinstance(module, AttentionLayerBase) and not isinstance(module, AttentionLayer | MambaBase):
            raise refusal(model_config, f"it keeps a cache of its own kind ({type(module).__name__})")
    for rope in (child for holder in _holders(model) for child in holder.children()):
        name = type(rope).__name__
        if "Rotary" in name and type(rope) not in TABLE_ROPES and not is_transformers_rope(rope):
            raise refusal(model_config, f"its {name} is a kind of RoPE that is not supported")


def _holders(model: nn.Module) -> list[nn.Module]:
    """Vision and audio towers hold no decoder attention, and keep their RoPE."""
    return [
        module for module in model.modules() if any(isinstance(m, AttentionLayer) for m in module.modules())
    ]


def _replace_ropes(model: nn.Module, length: int, device: torch.device, model_config: ModelConfig) -> None:
    exact: dict[nn.Module, nn.Module] = {}
    for holder in _holders(model):
        for name, rope in list(holder.named_children()):
            if type(rope) in TABLE_ROPES:
                exact[rope] = exact.get(rope) or ExactNativeRope(rope, length, device)
            elif is_transformers_rope(rope):
                exact[rope] = exact.get(rope) or ExactTransformersRope(rope, length, device, model_config)
            else:
                continue
            setattr(holder, name, exact[rope])
        adapt_fused_kernel(holder)


def _learn_rotations(probe: Probe, layers: list[AttentionLayer], stream_limit: int) -> dict[str, Rotation]:
    positions = probe_positions(stream_limit)
    try:
        seen = probe.run(positions)
    except UnsupportedRope:
        raise
    except Exception as error:
        raise refusal(probe.model_config, f"a trial run up to the stream limit failed ({error!r})") from error
    candidates = candidate_rotations(m.turns for m in probe.model.modules() if isinstance(m, ExactCosSin))
    # Dummy weights may give zeros or NaN, and their output is never read.
    is_dummy = probe.vllm_config.load_config.load_format == "dummy"
    rotations = {}
    for layer in layers:
        name = layer.layer_name
        if name not in seen or len(seen[name][0]) != len(positions):
            raise UnsupportedRope(f"{name} does not run once for each token, so its rotation is unknown")
        rotation, error_seen = best_fit(_possible(candidates, layer), seen[name], positions)
        if error_seen > TOLERANCES[probe.model_config.dtype] and not is_dummy:
            raise UnsupportedRope(
                f"what {name} receives depends on position in some way other than rotation, "
                "such as a query scale that grows with position"
            )
        rotations[name] = replace(rotation, turns=rotation.turns.to(probe.device))
    return rotations


def _possible(candidates: list[Rotation], layer: AttentionLayer) -> list[Rotation]:
    """A latent is absorbed into the query, so only the channels after it can turn."""
    if not isinstance(layer, MLAAttention):
        return candidates
    size = layer.qk_rope_head_dim
    if possible := [
        rotation for rotation in candidates if rotation.at_end and 2 * len(rotation.turns) == size
    ]:
        return possible
    raise UnsupportedRope(f"{layer.layer_name} has latent attention (MLA) without RoPE")
