"""Qwen3-Next and Qwen3.5 normalise and rotate in one GPU kernel, which reads the RoPE table itself."""

from types import MethodType

import torch
from torch import nn
from vllm.model_executor.layers.fused_qk_norm_rope import fused_qk_rmsnorm_rope_gate

from vllm_sink.compat.patch import Patch


def adapt_fused_kernel(block: nn.Module) -> None:
    """Hand the kernel this step's exact table. Other models that inherit the switch take their plain path."""
    if not getattr(block, "use_fused_qk_norm_rope_gate", False):
        return
    if type(block).__name__ == "Qwen3NextAttention":
        block._project_qkv_gate = MethodType(_project_qkv_gate, block)
    else:
        block.use_fused_qk_norm_rope_gate = False


def _project_qkv_gate(
    block: nn.Module, qkv: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    query_and_gate, key, value = qkv.split([2 * block.q_size, block.kv_size, block.kv_size], dim=-1)
    rows, table = block.rotary_emb.table(positions, qkv.dtype)
    query, key, gate = fused_qk_rmsnorm_rope_gate(
        query_and_gate,
        key,
        block.q_norm.weight,
        block.k_norm.weight,
        cos_sin_cache=table,
        positions=rows,
        eps=block.q_norm.variance_epsilon,
        num_q_heads=block.num_heads,
        num_kv_heads=block.num_kv_heads,
        head_dim=block.head_dim,
        rotary_dim=block.rotary_emb.rotary_dim,
        norm_beta=1.0,
    )
    return query, key, value, gate


PATCH = Patch(
    reason="The block hands vLLM's RoPE table straight to its fused kernel.",
    retire_when="It asks its RoPE module for the table.",
    is_required=True,
    changes=("vllm.model_executor.models.qwen3_next:Qwen3NextAttention._project_qkv_gate",),
)
