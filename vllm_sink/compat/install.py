"""Applies patches, each at most once in a process."""

import functools
from collections.abc import Iterable
from importlib import import_module

from vllm_sink.compat.patch import Patch


def install(modules: Iterable[str]) -> list[Patch]:
    return [_apply(module) for module in modules]


@functools.cache
def _apply(module: str) -> Patch:
    patch = import_module(f"vllm_sink.{module}").PATCH
    patch.apply()
    return patch
