"""Writes each compilation to the trace, and saves the time of making machine code that would never run."""

import functools
import re

import torch._dynamo
import triton
from cutlass import cute
from triton.backends.nvidia.compiler import CUDABackend
from vllm.vllm_flash_attn.cute import interface as flash_attention_4

from null_device import device
from null_device.wrapping import wrap


def install(machine_code):
    # Triton reports a kernel from its cache on disk too, so a warm cache hides nothing.
    triton.knobs.compilation.listener = lambda src, **_: device.write(f"compile Triton {src.name}")
    torch._dynamo.callback_handler.register_start_callback(lambda _: device.write("compile torch.compile"))
    if not machine_code:
        wrap(CUDABackend, "add_stages", _stop_after_front_end)
    CuteCompiler(machine_code).install()


def _stop_after_front_end(add_stages, backend, stages, *args):
    """Triton still parses, type-checks and specialises each kernel."""
    add_stages(backend, stages, *args)
    stages.update(ttgir=_describe, llir=lambda *_: "", ptx=lambda *_: "", cubin=lambda *_: b"no code")


def _describe(module, metadata):
    """The facts that Triton's later stages would have recorded for its launcher."""
    metadata["name"] = re.search(r"tt\.func public @(\w+)", str(module))[1]
    metadata.update(shared=0, tmem_size=0, tensordesc_meta=[])
    for scratch in ("global_scratch", "profile_scratch"):
        metadata.update({f"{scratch}_size": 0, f"{scratch}_align": 1})
    return ""


class CuteCompiler:
    """FlashAttention 4 chooses and caches its kernels as on a GPU, but the null device cannot load them.

    So their launches are written here. A grid is made inside the compiled code; in its place stand the three
    counts that it follows from: sequences, KV heads and splits.
    """

    def __init__(self, machine_code):
        self._machine_code = machine_code

    def install(self):
        wrap(cute, "compile", self._compile)
        wrap(flash_attention_4, "_get_fwd_config", self._keep_choice)

    def _keep_choice(self, choose, **problem):
        self._config, self._inputs = choose(**problem)
        return self._config, self._inputs

    def _compile(self, compile_kernel, kernel, *args, **kwargs):
        name = type(kernel).__name__
        is_attention = name.startswith("FlashAttention") and "Combine" not in name
        if is_attention:
            config = flash_attention_4.fwd_codegen_config(self._config)
            name += f"<local={self._inputs.local}, {config}>"
        device.write(f"compile CuTe {name}")
        print(f"null device: CuTe compiles {name}")
        if self._machine_code:
            compile_kernel(kernel, *args, **kwargs)
        return functools.partial(self._launch, name, is_attention)

    def _launch(self, name, is_attention, *args, **kwargs):
        grid = "1,1,1"
        if is_attention:
            grid = f"{self._inputs.batch_size},{self._inputs.num_heads_kv},{self._config.num_splits}"
        device.enqueue(f"launch {grid} {name}")
