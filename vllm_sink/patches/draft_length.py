"""Keep the stream limit when a draft model's RoPE table is shorter.

Target: `VllmConfig._limit_max_model_len_to_draft`, which the engine core runs again after start-up.
Reason: it would leave a `max_model_len` there below what the front end admits. Under the policy a draft has
no table, and sees no further than the cache, which vLLM has fitted to it already.
Retire when: vLLM separates a request's length from the model's context.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig

from vllm_sink.patches import wrap
from vllm_sink.policy import SinkPolicy


def install() -> None:
    wrap(VllmConfig, "_limit_max_model_len_to_draft", _limit)


def _limit(original: Callable[..., None], config: Any) -> None:
    if SinkPolicy.of(config) is None:
        original(config)
