"""Compiles every form of the kernels for the GPU on the command line, and prints what each needs as JSON.

It needs no GPU, and must run outside Triton's interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from support.merge_case import Case
from vllm_sink.kernels.block_tables import gather_live_columns_kernel, narrow_table_kernel

LLAMA = Case(((16, 60, 1),), torch.bfloat16, heads=8, head_size=128, rotary_size=128, block_size=64)
SHAPES = {
    "llama": LLAMA,
    "smollm": replace(LLAMA, heads=6, head_size=64, rotary_size=64, block_size=16),
    "wide": replace(LLAMA, head_size=256, rotary_size=64, soft_cap=50.0),
    "widest": replace(LLAMA, head_size=512, rotary_size=128, segments=1),
    "interleaved": replace(LLAMA, heads=32, rotary_size=64, interleaved=True, segments=16),
    "uneven": replace(LLAMA, heads=2, head_size=80, rotary_size=32, segments=1),
    "seven-heads-a-key": replace(LLAMA, heads=14),
    "no-rope": replace(LLAMA, rotary_size=0),
    "float32": replace(LLAMA, dtype=torch.float32, segments=1),
    "fp8": replace(LLAMA, is_fp8=True, has_fp8_query=True),
}
DEEPSEEK = replace(LLAMA, rotary_size=64, interleaved=True, at_end=True)
# To save time, the suite compiles only some of these, for one GPU.
VARIANT_SHAPES = {
    "given-distances": replace(LLAMA, has_distances=True),
    "latent": replace(DEEPSEEK, heads=16, kv_heads=1, head_size=576, is_latent=True),
    "expanded-latent": replace(DEEPSEEK, heads=2, head_size=192, narrow_values=128),
    "glm-expanded-latent": replace(DEEPSEEK, heads=2, head_size=256),
    "minicpm3": replace(LLAMA, heads=2, head_size=96, rotary_size=32, at_end=True),
    "narrow-values": replace(LLAMA, heads=32, head_size=192, rotary_size=64, narrow_values=128),
    "alibi": replace(LLAMA, heads=2, rotary_size=0, has_alibi=True, segments=1),
}
compiled_kernels = []


def pretend_to_launch(target):
    """All that Triton asks of a driver, so that arguments are specialised as on a GPU."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)

    def note(kernel, grid):
        if kernel not in compiled_kernels:
            compiled_kernels.append(kernel)

    CompiledKernel.__getitem__ = note
    CompiledKernel.run = lambda *arguments: None


def needs(shape, kernel):
    """Shared memory, and on NVIDIA GPUs the stack that registers spill to and the buffers of keys."""
    report = {"shape": shape, "kernel": kernel.name, "shared": kernel.metadata.shared}
    if "cubin" in kernel.asm:
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            registers, stack = re.search(
                r"REG:(\d+) STACK:(\d+)", subprocess.getoutput(" ".join(command))
            ).groups()
        buffers = re.findall(r"local_alloc.*memdesc<(\d+)x\d+x\d+x", kernel.asm["ttgir"])
        report |= {
            "registers": int(registers),
            "stack": int(stack),
            "buffers": min(map(int, buffers), default=0),
        }
    return report


def compile_table_kernels():
    ints, longs = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int64)
    addresses = torch.zeros(1, dtype=torch.uint64)
    arguments = dict.fromkeys(gather_live_columns_kernel.arg_names, ints)
    arguments.update(source_addresses=addresses, target_addresses=addresses, slots=longs, table_strides=longs)
    arguments.update(num_requests=3, num_blocks_stride=8, TILE=1024)
    yield gather_live_columns_kernel.warmup(grid=(1, 1), **arguments)
    yield narrow_table_kernel.warmup(*[ints] * 5, 1, 16384, 208, 4080, 64, 512, grid=(1,))


def main(architecture, *shapes):
    is_amd = architecture.startswith("gfx")
    pretend_to_launch(
        GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture), 32)
    )
    reports = [needs("tables", kernel) for kernel in compile_table_kernels()]
    for shape in shapes:
        # The T4 has no bfloat16.
        case = (SHAPES | VARIANT_SHAPES)[shape]
        case = (
            replace(case, dtype=torch.float16)
            if (architecture, case.dtype) == ("75", torch.bfloat16)
            else case
        )
        layer, arguments, *_ = case.build()
        compiled_kernels.clear()
        layer.attend(*arguments)
        reports += [needs(shape, kernel) for kernel in compiled_kernels]
    print(json.dumps(reports))


if __name__ == "__main__":
    main(*sys.argv[1:])
