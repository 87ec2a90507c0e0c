"""Sizes vLLM's limits on media for a stream: many items, of which none is longer than the cache."""

import copy
from typing import Any

from vllm.config import ModelConfig, MultiModalConfig

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import PolicyError, SinkPolicy

# The default stream limit holds this many of the smallest images. vLLM's own default is 999.
DEFAULT_MAX_ITEMS = 2**14


class StreamMediaConfig(MultiModalConfig):
    def get_limit_per_prompt(self, modality: str) -> int:
        given = self.limit_per_prompt.get(modality)
        is_default = (given is None or given.count is None) and not self.language_model_only
        return DEFAULT_MAX_ITEMS if is_default else super().get_limit_per_prompt(modality)


def configure_media(model: ModelConfig) -> None:
    if (media := model.multimodal_config) is None:
        return
    if model.uses_mrope and media.is_multimodal_pruning_enabled():
        raise PolicyError(
            "--kv-policy sink cannot be used with video pruning, which moves this model's positions after "
            "encoding. Drop --video-pruning-rate."
        )
    media.__class__ = StreamMediaConfig


def _budget_for_cache(original: Original, budget: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    if policy := SinkPolicy.of(config):
        # Copies, because other threads read the stream limit meanwhile.
        config = copy.copy(config)
        config.model_config = copy.copy(config.model_config)
        config.model_config.max_model_len = policy.cache
    original(budget, config, *args, **kwargs)


PATCH = Patch(
    reason="vLLM sizes the encoder's memory for a video as long as max_model_len, here the stream limit.",
    retire_when="vLLM separates a request's length from the model's context.",
    is_required=True,
    wraps={"vllm.multimodal.encoder_budget:MultiModalBudget.__init__": _budget_for_cache},
)
