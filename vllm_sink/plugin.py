"""The entry points that vLLM calls in each of its processes."""

import functools

from vllm_sink.cpu import environment


@functools.cache
def register() -> None:
    """Add the `--kv-*` flags. Everything else waits until an engine turns the policy on."""
    from vllm_sink.patches import engine_args

    engine_args.install()
    # Another vLLM may lack what the other patches wrap. It still serves with the policy off.
    if engine_args.is_vllm_supported():
        from vllm_sink.patches import (
            capacity_messages,
            draft_length,
            frontend_activation,
            pickled_arguments,
            prompt_hashing,
        )

        for patch in (
            capacity_messages,
            draft_length,
            frontend_activation,
            pickled_arguments,
            prompt_hashing,
        ):
            patch.install()


def cpu_platform() -> str | None:
    if not environment.is_cpu_mode():
        return None
    environment.prepare()
    return "vllm_sink.cpu.platform.TorchCpuPlatform"
