"""Small default batches for CPU mode."""

from typing import Any

from vllm_sink.compat.patch import Original, Patch

MAX_NUM_BATCHED_TOKENS = 512
MAX_NUM_SEQS = 16


def _small_batches(original: Original, *args: Any, **kwargs: Any) -> tuple[dict, dict]:
    tokens, seqs = original(*args, **kwargs)
    return dict.fromkeys(tokens, MAX_NUM_BATCHED_TOKENS), dict.fromkeys(seqs, MAX_NUM_SEQS)


PATCH = Patch(
    reason="vLLM's CPU defaults suit compiled kernels on a large host. Each of 256 sequences would reserve "
    "a stream limit of token ids.",
    retire_when="A platform can set these defaults.",
    is_required=False,
    wraps={"vllm.engine.arg_utils:EngineArgs.get_batch_defaults": _small_batches},
)
