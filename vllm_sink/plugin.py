"""The entry points that vLLM calls in each of its processes."""

import functools
import os

CPU_MODE_VARIABLE = "VLLM_SINK_CPU"


@functools.cache
def register() -> None:
    """Add the `--kv-*` flags. Everything else waits until an engine turns the policy on."""
    from vllm_sink.patches import (
        capacity_messages,
        engine_args,
        frontend_activation,
        pickled_arguments,
        prompt_hashing,
    )

    engine_args.install()
    frontend_activation.install()
    capacity_messages.install()
    prompt_hashing.install()
    pickled_arguments.install()


def cpu_platform() -> str | None:
    """Opt-in, so that a GPU node with a broken driver fails instead of crawling."""
    if os.getenv(CPU_MODE_VARIABLE) != "1":
        return None
    from vllm_sink.cpu import environment

    environment.prepare()
    return "vllm_sink.cpu.platform.TorchCpuPlatform"
