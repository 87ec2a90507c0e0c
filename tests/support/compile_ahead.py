"""Compiles the kernels for the CUDA architecture on the command line. Needs no GPU, and no interpreter."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from support.merge_case import CASES, Case
from vllm_sink.kernels.block_tables import gather_live_columns_kernel
from vllm_sink.kernels.sink_attention import kernel_launch, merge_sinks_kernel

# The least that a supported GPU has (sm_86 and sm_89).
SHARED_MEMORY_BYTES = 99 * 1024


def name_the_target(architecture):
    """All that Triton asks of a driver until it launches, so arguments are specialised as on a GPU."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)


def compile_kernel(kernel, arguments):
    compiled = kernel.warmup(grid=(1, 1), **arguments)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY_BYTES, compiled.metadata.shared
    print(kernel.__name__, compiled.metadata.shared)


def main(architecture):
    name_the_target(architecture)
    llama = Case(((16, 60, 1),), torch.bfloat16, heads=8, head_size=128, rotary_size=128, padding=0)
    prefill = replace(llama, requests=((16, 60, 20),))
    cases = [
        llama,
        prefill,
        replace(prefill, head_size=256, rotary_size=64, interleaved=True, soft_cap=50.0),
        CASES["no-rope"],
    ]
    if architecture >= 90:
        cases.append(replace(llama, is_fp8=True))
    for case in cases:
        compile_kernel(merge_sinks_kernel, kernel_launch(**case.build()[0])[1])

    arguments = dict.fromkeys(gather_live_columns_kernel.arg_names, torch.zeros(1, dtype=torch.int32))
    addresses, strides = torch.zeros(1, dtype=torch.uint64), torch.zeros(1, dtype=torch.int64)
    arguments.update(
        source_addresses=addresses, target_addresses=addresses, slots=strides, table_strides=strides
    )
    arguments.update(num_requests=3, num_blocks_stride=8, TILE=1024)
    compile_kernel(gather_live_columns_kernel, arguments)


if __name__ == "__main__":
    main(int(sys.argv[1]))
