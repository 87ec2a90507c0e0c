"""Spares Triton's interpreter work that it would repeat on every call."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from triton.runtime import interpreter

from vllm_sink.compat.patch import Original, Patch


@functools.cache
def _patch_once(original: Original, kernel: Callable[..., Any]) -> Any:
    original(kernel)
    return interpreter._LangPatchScope()


def _set_up() -> None:
    # Its overflow checks cost several operations for each integer one, and are never asserted.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


PATCH = Patch(
    reason="Triton rewrites its language module before every interpreted call, which is half of a small "
    "model's decode step. Nothing compiles Triton in CPU mode, so once a kernel is enough.",
    retire_when="The interpreter keeps a language object of its own.",
    is_required=False,
    wraps={"triton.runtime.interpreter:_patch_lang": _patch_once},
    set_up=_set_up,
)
