"""Exact RoPE for vLLM's own models, whose modules turn queries and keys by rows of a finite table."""

import copy
from typing import NoReturn

import torch
from torch import nn
from vllm import ir
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import rotary_embedding as stock
from vllm.model_executor.layers.rotary_embedding.mrope import apply_interleaved_rope

from vllm_sink.worker.rope.spectrum import ExactCosSin, Spectrum, UnsupportedRope, sample_positions

# The classes that do nothing but look up a row and rotate by it. A subclass may do more, so types must match.
TABLE_ROPES = (
    stock.RotaryEmbedding,
    stock.DeepseekScalingRotaryEmbedding,
    stock.DynamicNTKAlphaRotaryEmbedding,
    stock.DynamicNTKScalingRotaryEmbedding,
    stock.Gemma4RotaryEmbedding,
    stock.LinearScalingRotaryEmbedding,
    stock.Llama3RotaryEmbedding,
    stock.MRotaryEmbedding,
    stock.NTKScalingRotaryEmbedding,
    stock.Phi3LongRoPEScaledRotaryEmbedding,
    stock.YaRNScalingRotaryEmbedding,
)


class ExactNativeRope(nn.Module):
    """Rotates with vLLM's own kernels, by angles computed for just the positions of this step."""

    rope_is_inplace = False

    def __init__(self, rope: nn.Module, length: int, device: torch.device) -> None:
        super().__init__()
        self.head_size = rope.head_size
        self.rotary_dim = rope.rotary_dim
        self.is_neox_style = getattr(rope, "is_neox_style", True)
        table = _float32_table(rope, length)
        positions = sample_positions(len(table))
        spectrum = Spectrum.read(positions, *table[positions].chunk(2, dim=-1))
        self.cos_sin = ExactCosSin(spectrum, device, _axes(rope))

    @property
    def cos_sin_cache(self) -> NoReturn:
        raise UnsupportedRope("its code reads vLLM's RoPE table directly, which ends at the trained length")

    def forward(
        self, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if torch.compiler.is_compiling():
            # Pointwise throughout, so that it fuses into the kernel that stock RoPE would have run in.
            cos, sin = self.cos_sin(positions, query.dtype)
            return self._rotate(query, cos, sin), None if key is None else self._rotate(key, cos, sin)
        rows, table = self.table(positions, query.dtype)
        layout = self.head_size, table, self.is_neox_style
        # Uncompiled callers may count on rotation in place. A tensor copied onto itself costs nothing.
        if key is None:
            return query.copy_(ir.ops.rotary_embedding_query_only.maybe_inplace(rows, query, *layout)), None
        turned_query, turned_key = ir.ops.rotary_embedding.maybe_inplace(rows, query, key, *layout)
        return query.copy_(turned_query), key.copy_(turned_key)

    def table(self, positions: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Row numbers to use in place of `positions`, and the table that they index."""
        if torch.compiler.is_compiling():
            return self._make_table(positions, dtype)
        # Made once a step, for all layers.
        tables = vars(get_forward_context()).setdefault("exact_rope_tables", {})
        key = self, positions, dtype  # Tensors hash by identity.
        if key not in tables:
            tables[key] = self._make_table(positions, dtype)
        return tables[key]

    def _make_table(self, positions: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.arange(positions.shape[-1], device=positions.device)
        return rows, torch.cat(self.cos_sin(positions, dtype), dim=-1)

    def _rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        """Without vLLM's joining of halves, which makes Inductor round an fp8 query in a further launch."""
        heads = x.view(cos.shape[0], -1, self.head_size)
        # The axis along which the two channels of a pair lie.
        axis, pair_shape = (-2, (2, -1)) if self.is_neox_style else (-1, (-1, 2))
        pairs = heads[..., : self.rotary_dim].unflatten(-1, pair_shape)
        signs = (2 * torch.arange(2, device=x.device) - 1).to(x.dtype).view(pair_shape)
        cos, sin = (values.to(x.dtype).unsqueeze(1).unsqueeze(axis) for values in (cos, sin))
        turned = (pairs * cos + pairs.flip(axis) * (sin * signs)).flatten(-2)
        if self.rotary_dim < self.head_size:
            turned = torch.cat((turned, heads[..., self.rotary_dim :]), dim=-1)
        return turned.reshape(x.shape)


def _axes(rope: nn.Module) -> torch.Tensor | None:
    if not (sections := getattr(rope, "mrope_section", None)):
        return None
    axes = torch.arange(len(sections), device="cpu")
    if rope.mrope_interleaved:
        return apply_interleaved_rope(axes[:, None].expand(-1, sum(sections)), sections)
    return axes.repeat_interleave(axes.new_tensor(sections))


def _float32_table(rope: nn.Module, length: int) -> torch.Tensor:
    """The table that `rope` would hold, before rounding, for a model that sees `length` tokens."""
    if isinstance(rope, stock.Phi3LongRoPEScaledRotaryEmbedding):
        if length > rope.original_max_position_embeddings:
            return rope._compute_cos_sin_cache(length, rope.long_factor, rope.long_mscale)
        return rope._compute_cos_sin_cache(length, rope.short_factor, rope.short_mscale)
    # vLLM shares these modules between the engines of a process, so the original must not change.
    rope = copy.copy(rope)
    if isinstance(rope, stock.DynamicNTKScalingRotaryEmbedding):
        rope.max_position_embeddings = max(rope.max_position_embeddings, length)
    elif not hasattr(rope, "beta_fast") or rope.scaling_factor is None:
        # Only YaRN's frequencies depend on the table's length, which may be millions of rows.
        rope.max_position_embeddings = min(rope.max_position_embeddings, 2048)
    return rope._compute_cos_sin_cache()


_STOCK = "vllm.model_executor.layers.rotary_embedding"
# `ExactNativeRope` takes the place of these.
RELIES_ON = (
    f"{_STOCK}.base:RotaryEmbedding",
    f"{_STOCK}.deepseek_scaling_rope:DeepseekScalingRotaryEmbedding",
    f"{_STOCK}.mrope:MRotaryEmbedding",
    f"{_STOCK}.phi3_long_rope_scaled_rope:Phi3LongRoPEScaledRotaryEmbedding",
)
