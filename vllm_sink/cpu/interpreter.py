"""Patches Triton's `_patch_lang`, which rewrites the language module before every interpreted call.

That is half of a decode step on a small model. Nothing compiles Triton in CPU mode, so once a kernel is
enough and nothing needs restoring. An interpreter that kept its own language object would retire this.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from triton.runtime import interpreter

from vllm_sink.compat.patch import wrap


@functools.cache
def _patch_once(original: Callable[..., Any], kernel: Callable[..., Any]) -> Any:
    original(kernel)
    return interpreter._LangPatchScope()


@functools.cache
def install() -> None:
    wrap("triton.runtime.interpreter:_patch_lang", _patch_once)
    # Its overflow checks cost several operations for each integer one, and are never asserted.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
