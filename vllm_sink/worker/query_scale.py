"""Some models scale each query by its position. Under the policy that is its position in the cache."""

import torch
from torch import nn
from vllm.model_executor.models import deepseek_v2, llama4, mistral

from vllm_sink.compat.patch import Patch


class _InCache(nn.Module):
    cache_ends: torch.Tensor
    """For each token of the batch, the last position of its request's cache."""

    def _in_cache(self, positions: torch.Tensor) -> torch.Tensor:
        return torch.minimum(positions, self.cache_ends[: positions.shape[0]])


class SinkMistralAttention(_InCache, mistral.MistralAttention):
    def _get_llama_4_attn_scale(self, positions: torch.Tensor) -> torch.Tensor:
        return super()._get_llama_4_attn_scale(self._in_cache(positions))


class SinkLlama4Attention(_InCache, llama4.Llama4Attention):
    def _get_attn_scale(self, positions: torch.Tensor) -> torch.Tensor:
        return super()._get_attn_scale(self._in_cache(positions))


class SinkDeepseekLayer(_InCache, deepseek_v2.DeepseekV2DecoderLayer):
    scaling: dict

    def forward(
        self,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        llama_4_scaling: torch.Tensor | None = None,
        *args: object,
        **kwargs: object,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The model has worked the scale out for the positions in the text."""
        length, beta = self.scaling["original_max_position_embeddings"], self.scaling["beta"]
        scale = deepseek_v2._get_llama_4_scaling(length, beta, self._in_cache(positions))
        return super().forward(positions, hidden_states, residual, scale, *args, **kwargs)


_SINK_CLASSES = {
    mistral.MistralAttention: SinkMistralAttention,
    llama4.Llama4Attention: SinkLlama4Attention,
    deepseek_v2.DeepseekV2DecoderLayer: SinkDeepseekLayer,
}


def scale_queries_in_cache(model: nn.Module, cache_ends: torch.Tensor, scaling: dict | None) -> None:
    """`scaling` is the config's `llama_4_scaling`. The RoPE probe refuses any scale that this misses."""
    for module in model.modules():
        if sink_class := _SINK_CLASSES.get(type(module)):
            module.__class__, module.cache_ends = sink_class, cache_ends
            if sink_class is SinkDeepseekLayer:
                module.scaling = scaling


# It makes the scale that `SinkDeepseekLayer` makes anew.
RELIES_ON = ("vllm.model_executor.models.deepseek_v2:DeepseekV2Model.forward",)
PATCH = Patch(
    reason="These modules scale a query by its position in the text, which has no end.",
    retire_when="A model takes the positions for its query scale apart from those for RoPE.",
    is_required=True,
    changes=(
        "vllm.model_executor.models.mistral:MistralAttention.forward",
        "vllm.model_executor.models.llama4:Llama4Attention.forward",
        "vllm.model_executor.models.deepseek_v2:DeepseekV2DecoderLayer.forward",
    ),
)
