"""Keeps the stream limit when a draft model's RoPE table is shorter."""

from typing import Any

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy


def _limit(original: Original, config: Any) -> None:
    if SinkPolicy.of(config) is None:
        original(config)


PATCH = Patch(
    reason="The engine core lowers max_model_len to the draft's again after start-up, below what the API "
    "server admits. Under the policy a draft has no table, and vLLM has fitted the cache to it "
    "already.",
    retire_when="vLLM separates a request's length from the model's context.",
    is_required=True,
    wraps={"vllm.config.vllm:VllmConfig._limit_max_model_len_to_draft": _limit},
)
