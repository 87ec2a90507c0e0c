"""Imported once by the fork server, so that each engine or server starts without importing vLLM again."""

from vllm.platforms import current_platform

if current_platform.is_cpu():
    import vllm_sink.cpu.worker  # noqa: F401
