"""The type in which this CPU multiplies matrices."""

import functools
import platform

import torch

IS_X86 = platform.machine() == "x86_64"


@functools.cache
def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """Without instructions for a 16-bit type, PyTorch's products in it are many times slower than float32."""
    is_native = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
    }
    return dtype if dtype in is_native and is_native[dtype]() else torch.float32
