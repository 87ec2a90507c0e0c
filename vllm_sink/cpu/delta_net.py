"""A PyTorch stand-in for the gated delta net, the recurrent layer of Qwen3-Next and Qwen3.5."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from vllm_sink.compat.patch import Patch
from vllm_sink.policy import PolicyError

NO_SPECULATION = "CPU mode cannot speculate on a model with recurrent layers. Use a GPU."

_library = torch.library.Library("_C", "FRAGMENT")


def _set_up() -> None:
    # vLLM makes an operator of this function when it builds the first such layer.
    gdn_attention.cpu_gdn_attention_core = _run_layer
    _library.define("causal_conv1d_weight_pack(Tensor weight) -> Tensor")
    _library.impl("causal_conv1d_weight_pack", torch.clone, "CPU")


def _run_layer(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    if layer.num_spec:
        raise PolicyError(NO_SPECULATION)
    conv_states, memories = layer.kv_cache[:2]
    if not is_conv_state_dim_first():
        conv_states = conv_states.mT

    starts = batch.non_spec_query_start_loc[: batch.num_decodes + batch.num_prefills + 1].tolist()
    for row, (start, end) in enumerate(pairwise(starts)):
        slot = int(batch.non_spec_state_indices_tensor[row])
        conv_state, memory = conv_states[slot], memories[slot]
        if row >= batch.num_decodes and not batch.has_initial_state[row]:
            conv_state.zero_()
            memory.zero_()
        offset, checkpoint_slot = _checkpoint(batch, row)
        if offset:
            head = slice(start, start := start + offset)
            core_attn_out[head] = _advance(layer, conv_state, memory, mixed_qkv[head], b[head], a[head])
            conv_states[checkpoint_slot], memories[checkpoint_slot] = conv_state, memory
        if start < end:
            rest = slice(start, end)
            core_attn_out[rest] = _advance(layer, conv_state, memory, mixed_qkv[rest], b[rest], a[rest])


def _checkpoint(batch: Any, row: int) -> tuple[int, int]:
    """After how many of its tokens a request's state is saved for the prefix cache (0: never), and where."""
    if batch.checkpoint is None or row < batch.num_decodes:
        return 0, NULL_BLOCK_ID
    slot = int(batch.checkpoint.state_indices[row])
    return 0 if slot == NULL_BLOCK_ID else batch.checkpoint.offsets[row], slot


def _advance(
    layer: Any,
    conv_state: torch.Tensor,
    memory: torch.Tensor,
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
) -> torch.Tensor:
    """Run one request's tokens, updating its `[channels, history]` and `[heads, value, key]` states."""
    history = torch.cat((conv_state.to(mixed_qkv.dtype), mixed_qkv.T), dim=1)
    conv_state.copy_(history[:, len(mixed_qkv) :])
    kernel = layer.conv1d.weight.view(len(history), 1, -1)
    convolved = F.silu(F.conv1d(history, kernel, layer.conv1d.bias, groups=len(history))).T
    queries, keys, values = (x[0].float() for x in layer.rearrange_mixed_qkv(convolved))
    queries, keys = (
        (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
            len(memory) // x.shape[1], 1
        )
        for x in (queries, keys)
    )
    decays = (-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias)).exp()

    state, outputs = memory.float(), []
    for query, key, value, decay, rate in zip(
        queries, keys, values, decays, b.float().sigmoid(), strict=True
    ):
        state = state * decay[:, None, None]
        surprise = value[..., None] - state @ key[..., None]
        state = state + rate[:, None, None] * surprise * key[:, None]
        outputs.append((state @ query[..., None])[..., 0])
    memory.copy_(state)
    return torch.stack(outputs) * keys.shape[-1] ** -0.5


PATCH = Patch(
    reason="vLLM's own CPU layer calls compiled kernels that the official wheel lacks.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=True,
    changes=("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention:cpu_gdn_attention_core",),
    set_up=_set_up,
)
