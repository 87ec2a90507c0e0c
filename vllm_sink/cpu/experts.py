"""PyTorch stand-ins for the two mixture-of-experts operators that vLLM's CPU code calls."""

import torch
import torch.nn.functional as F

from vllm_sink.compat.patch import Patch

_library = torch.library.Library("_C", "FRAGMENT")


def _set_up() -> None:
    _library.define("prepack_moe_weight(Tensor weight, Tensor(a!) output, str isa) -> ()")
    _library.impl("prepack_moe_weight", _keep_layout, "CPU")
    _library.define(
        "cpu_fused_moe(Tensor(a!) output, Tensor tokens, Tensor w13, Tensor w2, Tensor? w13_bias, "
        "Tensor? w2_bias, Tensor topk_weights, Tensor topk_ids, bool skip_weighted, str act, str isa) -> ()"
    )
    _library.impl("cpu_fused_moe", _run_experts, "CPU")


def _keep_layout(weight: torch.Tensor, output: torch.Tensor, isa: str) -> None:
    output.copy_(weight)


def _run_experts(
    output: torch.Tensor,
    tokens: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    skip_weighted: bool,
    activation: str,
    isa: str,
) -> None:
    total = torch.zeros_like(output, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        rows, choices = (topk_ids == expert).nonzero(as_tuple=True)
        inner = F.linear(tokens[rows], w13[expert], None if w13_bias is None else w13_bias[expert])
        result = F.linear(
            _activate(inner, activation), w2[expert], None if w2_bias is None else w2_bias[expert]
        )
        total.index_add_(
            0, rows, result.float() * (1 if skip_weighted else topk_weights[rows, choices, None])
        )
    output.copy_(total)


def _activate(inner: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "relu2_no_mul":
        return F.relu(inner).square()
    if activation == "swigluoai":  # gpt-oss: interleaved, clamped and offset
        gate, up = inner[:, ::2].clamp(max=7), inner[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = inner.chunk(2, dim=-1)
    if activation == "silu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation]) * up


PATCH = Patch(
    reason="The official wheel lacks these operators.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=True,
    set_up=_set_up,
)
