"""PyTorch stand-ins for the compiled operators that vLLM's CPU worker calls."""

import functools

import torch
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch


def _mask_top_k_top_p(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None) -> None:
    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


@functools.cache
def install() -> torch.library.Library:
    """The cache holds the library, whose operators vanish when it is collected."""
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] node_ids) -> ()")
    library.impl("init_cpu_memory_env", lambda node_ids: None, "CompositeExplicitAutograd")
    library.define("cpu_topk_topp_exact(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()")
    library.impl("cpu_topk_topp_exact", _mask_top_k_top_p, "CPU")
    # These activations look their operator up when they are built, then run their PyTorch form.
    for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
        library.define(f"{activation}(Tensor(a!) output, Tensor input) -> ()")
    # On hosts with AMX, vLLM would repack small bfloat16 weights for a kernel that is missing.
    layer_utils.check_cpu_sgl_kernel = lambda *args: False
    return library
