"""Leaves the choice of an attention backend in CPU mode to the user."""

from typing import Any

from vllm_sink.compat.patch import Original, Patch


def _keep_backend(original: Original, config: Any) -> None:
    chosen = config.attention_config.backend
    original(config)
    config.attention_config.backend = chosen


PATCH = Patch(
    reason="Gemma 4 asks for Triton attention where there is no FlashAttention, and interpreted it crawls.",
    retire_when="A platform can tell the user's backend from a model's.",
    is_required=False,
    wraps={"vllm.config.vllm:VllmConfig.try_verify_and_update_config": _keep_backend},
)
