"""Linear layers on oneDNN, with their weights packed once instead of on every call."""

import functools

import torch
import torch.nn.functional as F

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.cpu.platform import is_compiled
from vllm_sink.cpu.precision import IS_X86, product_dtype

# Below this, `F.linear` has finished before oneDNN has found its kernel.
MIN_WEIGHTS = 2**16
# oneDNN lays the weights out for products with about so many rows.
TYPICAL_ROWS = 16


def choose_kernel(original: Original, layer: torch.nn.Module, remove_weight: bool) -> None:
    original(layer, remove_weight)
    weight = layer.weight
    if weight.is_meta or weight.ndim != 2 or weight.numel() < MIN_WEIGHTS or is_compiled():
        return
    dtype = product_dtype(weight.dtype)
    if IS_X86:
        kept = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(dtype), TYPICAL_ROWS)
    else:
        kept = weight.detach().to(dtype)
    multiply = _multiply_packed if IS_X86 else _multiply
    layer.cpu_linear = functools.partial(multiply, kept)
    if dtype != weight.dtype:
        layer.cpu_linear = functools.partial(_in_float32, layer.cpu_linear)
    if remove_weight:
        # As vLLM does for its own CPU kernels.
        layer.weight = torch.nn.Parameter(weight.new_empty(0), requires_grad=False)


def _multiply_packed(
    packed: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def _multiply(
    kept: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return F.linear(x, kept, bias)


def _in_float32(
    linear: Original, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return linear(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)


PATCH = Patch(
    reason="Without vLLM's CPU kernels, linear layers fall back to F.linear, which takes twice as long.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=False,
    wraps={
        # In this order: the first module takes the function from the second when it is imported.
        "vllm.model_executor.layers.vocab_parallel_embedding:dispatch_cpu_unquantized_gemm": choose_kernel,
        "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm": choose_kernel,
    },
)
