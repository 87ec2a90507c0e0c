"""Exact RoPE for the Transformers backend, whose modules hand cosines and sines to the model's own code."""

import inspect
from contextlib import AbstractContextManager

import torch
from torch import nn
from vllm.config import ModelConfig

from vllm_sink.compat.patch import Patch
from vllm_sink.worker.overriding import overriding
from vllm_sink.worker.rope.spectrum import ExactCosSin, Spectrum, UnsupportedRope, sample_positions

ALL_LAYERS = "all_layers"


def building_with_fixed_rope() -> AbstractContextManager[None]:
    """Load models inside this."""
    from vllm.model_executor.models.transformers import utils

    return overriding(utils, "dynamic_rope_update_is_noop", lambda vllm_config: True)


def is_transformers_rope(module: nn.Module) -> bool:
    parameters = list(inspect.signature(module.forward).parameters)
    return "Rotary" in type(module).__name__ and parameters[1:2] == ["position_ids"]


class ExactTransformersRope(nn.Module):
    """Returns what the replaced module did, in the same order, channel layout and dtype."""

    def __init__(self, rope: nn.Module, length: int, device: torch.device, model_config: ModelConfig) -> None:
        super().__init__()
        if hasattr(rope, "rope_type") and hasattr(rope, "config"):
            # vLLM fixed this one's LongRoPE factors by the stream limit. A new module picks those, and a
            # dynamic base, by the last position that it is given.
            rope = type(rope)(config=rope.config)
        self.by_layer_type = nn.ModuleDict()
        rope_type = getattr(rope, "rope_type", None)
        positions = sample_positions(length)
        for layer_type in rope_type if isinstance(rope_type, dict) else [None]:
            first, second = _call(rope, positions, torch.float32, layer_type, model_config)
            self.sin_first = not first[0].any()
            cos, sin = (second, first) if self.sin_first else (first, second)
            spectrum = Spectrum.read(positions, cos, sin)
            axes = self._axes(rope, layer_type, model_config) if model_config.uses_mrope else None
            self.by_layer_type[layer_type or ALL_LAYERS] = ExactCosSin(spectrum, device, axes)
            self.dtype = _call(rope, positions, model_config.dtype, layer_type, model_config)[0].dtype

    def forward(
        self, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # vLLM's batch is one sequence.
        cos, sin = self.by_layer_type[layer_type or ALL_LAYERS](position_ids.squeeze(-2), self.dtype)
        return (sin[None], cos[None]) if self.sin_first else (cos[None], sin[None])

    def _axes(self, rope: nn.Module, layer_type: str | None, model_config: ModelConfig) -> torch.Tensor:
        """Token n stands at 1 on axis n alone, so only that axis's channels have a sine."""
        steps = torch.eye(model_config.mrope_num_dims, dtype=torch.int64)[:, None]
        return _call(rope, steps, torch.float32, layer_type, model_config)[not self.sin_first].abs().argmax(0)


def _call(
    rope: nn.Module,
    positions: torch.Tensor,
    dtype: torch.dtype,
    layer_type: str | None,
    model_config: ModelConfig,
) -> list[torch.Tensor]:
    """The two `[positions, channels]` outputs of a stock module."""
    device = next(rope.buffers(), positions).device
    axes = (model_config.mrope_num_dims,) if model_config.uses_mrope else ()
    position_ids = positions.to(device).expand(*axes, 1, -1)
    x = torch.zeros(1, positions.shape[-1], 1, dtype=dtype, device=device)
    outputs = rope(x, position_ids, *([layer_type] if layer_type else []))
    if not isinstance(outputs, tuple) or [output.shape[:-1] for output in outputs] != [x.shape[:-1]] * 2:
        raise UnsupportedRope(f"its {type(rope).__name__} does not return a cosine and a sine for each token")
    return [output[0] for output in outputs]


PATCH = Patch(
    reason="vLLM would expect dynamic RoPE to rescale up to the stream limit, and turn torch.compile off.",
    retire_when="vLLM separates a request's length from the model's context.",
    is_required=True,
    changes=("vllm.model_executor.models.transformers.utils:dynamic_rope_update_is_noop",),
)
