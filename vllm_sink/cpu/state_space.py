"""PyTorch stand-ins for the operators of Mamba-2 and of short convolutions.

Their arguments keep the letters of Mamba's paper: a state decays by `exp(dt * A)`, `B` writes to it, `C`
reads it, and `D` skips it.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.cpu.delta_net import NO_SPECULATION
from vllm_sink.policy import PolicyError


def scan_prompts(
    original: Original,
    out: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    gate: None,
    starts: Tensor,
    chunk_states: Tensor | None,
    chunk_starts: Tensor,
) -> None:
    """vLLM has cut the tokens into chunks, none of which spans two requests."""
    assert gate is None, "Mamba-2 gates its output afterwards"
    rows = torch.bucketize(chunk_starts[:-1], starts, right=True) - 1
    x, B, C = x.float(), _by_head(B, x), _by_head(C, x)
    for number, (row, edges) in enumerate(zip(rows, pairwise(chunk_starts.tolist()), strict=True)):
        tokens = slice(*edges)
        read = _scan_chunk(states[row], dt[tokens, :, None] * x[tokens], dt[tokens] * A, B[tokens], C[tokens])
        out[tokens] = read + D.view(len(D), -1) * x[tokens]
        if chunk_states is not None:
            chunk_states[number] = states[row]


def _scan_chunk(state: Tensor, written: Tensor, log_decays: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Updates the `[heads, channels, slots]` state. Within a chunk, the scan is attention that decays."""
    # Differences of float32 sums would lose the latest tokens' decays.
    totals = log_decays.T.double().cumsum(-1)
    since_start, since_token = totals.exp().float(), (totals[:, :, None] - totals[:, None]).float()
    since_token = since_token.clamp_(max=0).exp_().tril_()
    weights = torch.einsum("thn,shn->hts", C, B) * since_token
    read = torch.einsum("hts,shc->thc", weights, written) + torch.einsum(
        "thn,hcn,ht->thc", C, state, since_start
    )
    state.mul_(since_start[:, -1, None, None])
    state.add_(torch.einsum("hs,shc,shn->hcn", since_token[:, -1], written, B))
    return read


def advance_states(
    original: Original,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    gate: None,
    dt_bias: Tensor,
    takes_softplus: bool,
    read_slots: Tensor,
    write_slots: Tensor,
    null_slot: int,
    out: Tensor,
    *speculation: Tensor | None,
) -> None:
    """One token of each decoding request."""
    assert gate is None and takes_softplus, "so it is in Mamba-2"
    dt = F.softplus(dt.float() + dt_bias)
    state = states[read_slots.flatten()] * (dt[..., None] * A).exp()
    state += (dt * x)[..., None] * _by_head(B, x)[:, :, None]
    states[write_slots.flatten()] = state.to(states.dtype)
    out.copy_((state @ _by_head(C, x)[..., None])[..., 0] + D * x)


def _by_head(by_group: Tensor, x: Tensor) -> Tensor:
    return by_group.float().repeat_interleave(x.shape[1] // by_group.shape[1], dim=1)


def advance_convolutions(
    original: Original,
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    *speculation: object,
) -> Tensor:
    """One token of each decoding request. A state holds each channel's latest inputs."""
    if states.shape[-1] >= weight.shape[-1]:
        raise PolicyError(NO_SPECULATION)
    history = torch.cat((states[slots.flatten()], x[..., None].to(states.dtype)), dim=-1)
    states[slots.flatten()] = history[..., 1:]
    convolved = (history.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (F.silu(convolved) if activation else convolved).to(x.dtype)


PATCH = Patch(
    reason="The official wheel lacks these operators.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=True,
    wraps={
        "vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d:causal_conv1d_update_cpu_vec": (
            advance_convolutions
        ),
        "vllm._cpu_ops:mamba_chunk_scan_fwd_cpu": scan_prompts,
        "vllm._cpu_ops:selective_state_update_cpu": advance_states,
    },
)
