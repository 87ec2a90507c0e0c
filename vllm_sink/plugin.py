"""The entry points that vLLM calls in each of its processes."""

import functools

from vllm_sink.compat import index
from vllm_sink.compat.install import install
from vllm_sink.cpu import environment


@functools.cache
def register() -> None:
    """Add the `--kv-*` flags. Everything else waits until an engine turns the policy on."""
    from vllm_sink.startup.engine_args import is_vllm_supported

    install(index.GATES)
    if is_vllm_supported():
        install(index.ENGINE)


def cpu_platform() -> str | None:
    if not environment.is_cpu_mode():
        return None
    environment.prepare()
    return "vllm_sink.cpu.platform.TorchCpuPlatform"
