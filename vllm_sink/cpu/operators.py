"""PyTorch stand-ins for the compiled operators that vLLM's CPU worker calls."""

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_only, apply_top_k_top_p_pytorch

from vllm_sink.compat.patch import Original, Patch

_library = torch.library.Library("_C", "FRAGMENT")


def mask_top_k_top_p(
    original: Original, logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    """Sorting is the cost, so top-p sorts only what top-k has left."""
    logits = logits.float()
    if k is None:
        return apply_top_k_top_p_pytorch(logits, None, p)
    logits = apply_top_k_only(logits, k)
    if p is None:
        return logits
    left, token_ids = logits.topk(max(1, int((logits > -torch.inf).sum(-1).max())), sorted=False)
    # In the vocabulary's order, so that equal logits are cut as they would be there.
    token_ids, order = token_ids.sort()
    return logits.scatter_(1, token_ids, apply_top_k_top_p_pytorch(left.gather(1, order), None, p))


def _set_up() -> None:
    _library.define("init_cpu_memory_env(int[] node_ids) -> ()")
    _library.impl("init_cpu_memory_env", lambda node_ids: None, "CompositeExplicitAutograd")
    # These activations look their operator up when they are built, then run their PyTorch form.
    for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
        _library.define(f"{activation}(Tensor(a!) output, Tensor input) -> ()")
    # On hosts with AMX, vLLM would repack small bfloat16 weights for a kernel that is missing.
    layer_utils.check_cpu_sgl_kernel = lambda *args: False


PATCH = Patch(
    reason="The official wheel lacks these operators.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=True,
    wraps={"vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p_cpu": mask_top_k_top_p},
    changes=("vllm.model_executor.layers.utils:check_cpu_sgl_kernel",),
    set_up=_set_up,
)
