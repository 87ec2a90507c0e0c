"""PyTorch stand-ins for the compiled operators that vLLM's CPU worker calls."""

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_sink.compat.patch import Patch

_library = torch.library.Library("_C", "FRAGMENT")


def _mask_top_k_top_p(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None) -> None:
    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


def _set_up() -> None:
    _library.define("init_cpu_memory_env(int[] node_ids) -> ()")
    _library.impl("init_cpu_memory_env", lambda node_ids: None, "CompositeExplicitAutograd")
    _library.define("cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()")
    _library.impl("cpu_topk_topp_exact", _mask_top_k_top_p, "CPU")
    # These activations look their operator up when they are built, then run their PyTorch form.
    for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
        _library.define(f"{activation}(Tensor(a!) output, Tensor input) -> ()")
    # On hosts with AMX, vLLM would repack small bfloat16 weights for a kernel that is missing.
    layer_utils.check_cpu_sgl_kernel = lambda *args: False


PATCH = Patch(
    reason="The official wheel lacks these operators.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=True,
    changes=("vllm.model_executor.layers.utils:check_cpu_sgl_kernel",),
    set_up=_set_up,
)
