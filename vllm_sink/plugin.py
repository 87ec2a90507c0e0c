"""The entry points that vLLM calls in each of its processes."""

import functools

from vllm_sink import cpu_mode
from vllm_sink.compat import index


@functools.cache
def register() -> None:
    """Add the `--kv-*` flags. Everything else waits until an engine turns the policy on."""
    # Not at the top: vLLM calls `cpu_platform` while it is still being imported.
    from vllm_sink.compat.check import find_refusal
    from vllm_sink.compat.install import install, install_gates

    install_gates(index.GATES)
    if find_refusal() is None:
        install(index.ENGINE)


def cpu_platform() -> str | None:
    if not cpu_mode.is_cpu_mode():
        return None
    cpu_mode.prepare()
    return "vllm_sink.cpu.platform.TorchCpuPlatform"
