"""Patches `EngineArgs.get_batch_defaults`, whose CPU values suit compiled kernels on a large host.

Each of 256 sequences would reserve a stream limit of token ids. A platform hook for defaults would retire it.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm_sink.compat.patch import wrap

MAX_NUM_BATCHED_TOKENS = 512
MAX_NUM_SEQS = 16


def _small_batches(original: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[dict, dict]:
    tokens, seqs = original(*args, **kwargs)
    return dict.fromkeys(tokens, MAX_NUM_BATCHED_TOKENS), dict.fromkeys(seqs, MAX_NUM_SEQS)


@functools.cache
def install() -> None:
    wrap("vllm.engine.arg_utils:EngineArgs.get_batch_defaults", _small_batches)
