"""Inspects a new architecture in the process that asks, instead of importing vLLM again in another."""

from collections.abc import Callable
from typing import Any

from vllm_sink.compat.patch import Original, Patch


def _run_here(original: Original, function: Callable[[], Any]) -> Any:
    return function()


PATCH = Patch(
    reason="The other process only keeps CUDA uninitialised, and adds half to a model's first start-up.",
    retire_when="vLLM inspects in place on a CPU.",
    is_required=False,
    wraps={"vllm.model_executor.models.registry:_run_in_subprocess": _run_here},
)
