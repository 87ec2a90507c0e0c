"""Applies patches, each at most once in a process."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module

from vllm_sink.compat.check import is_skipped
from vllm_sink.compat.patch import Patch, wrap


def install(modules: Iterable[str]) -> list[Patch]:
    """An optional patch whose targets have changed is not even imported."""
    return [_apply(module) for module in modules if not is_skipped(module)]


def install_gates(modules: Iterable[str]) -> None:
    """Any vLLM must go on serving without the policy. Where one gate is gone, the others refuse it."""
    for module in modules:
        for target, wrapper in _load(module).wraps.items():
            with suppress(ImportError, AttributeError):
                wrap(target, wrapper)


@functools.cache
def _apply(module: str) -> Patch:
    patch = _load(module)
    patch.apply()
    return patch


def _load(module: str) -> Patch:
    return import_module(f"vllm_sink.{module}").PATCH
