"""The kinds of attention layer that the policy converts."""

from typing import TypeAlias

from vllm.model_executor.layers.attention import Attention, MLAAttention

AttentionLayer: TypeAlias = Attention | MLAAttention
