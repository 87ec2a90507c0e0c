"""Which part of a long prompt cannot influence the answer.

Each layer carries a token's influence at most its window - 1 tokens further. So the pinned head and the last
H + 1 tokens give the same logits as the whole prompt, where H is the sum over layers.
"""

from dataclasses import dataclass
from typing import Self

from vllm.config import ModelConfig
from vllm.utils.math_utils import round_down, round_up
from vllm.v1.kv_cache_interface import KVCacheGroup
from vllm.v1.request import Request

from vllm_sink.policy import SinkPolicy, rewind_margin, rewound_tokens
from vllm_sink.scheduler.block_hashes import item_across
from vllm_sink.scheduler.block_manager import SinkManager

# Models with these settings run each layer several times.
_LOOP_SETTINGS = ("loop_num", "H_cycles")


def configured_reach(model_config: ModelConfig, policy: SinkPolicy) -> int | None:
    """At least H, for the API server, which has no KV cache groups. None if there is no horizon."""
    config = model_config.hf_text_config
    if policy.full_layers or model_config.is_hybrid or any(hasattr(config, name) for name in _LOOP_SETTINGS):
        return None
    if model_config.attention_chunk_size:
        # A cut would move the edges of its chunks.
        return None
    local = model_config.get_sliding_window() or policy.window
    num_local = list(getattr(config, "layer_types", None) or ()).count("sliding_attention")
    num_others = model_config.get_total_num_hidden_layers() - num_local
    # Some models' local layers see one token more than their config says.
    reach = num_local * local + num_others * (max(local, policy.window) - 1)
    return min(reach, policy.horizon_windows * policy.window) if policy.horizon_windows else reach


@dataclass(frozen=True)
class Jump:
    departure: int
    """The request computes up to here first: at least its pinned head."""
    target: int


@dataclass(frozen=True)
class Horizon:
    reach: int
    """H: outputs are exact from this many tokens after a jump's target."""
    run_up: int
    """Tokens computed before the first needed output: H, and a margin for the next turn to rewind into."""
    alignment: int

    @classmethod
    def of(cls, groups: list[KVCacheGroup], policy: SinkPolicy, alignment: int) -> Self | None:
        """None if a full or recurrent layer can remember any token."""
        if not all(issubclass(group.manager_cls, SinkManager) for group in groups):
            return None
        reach = sum(
            len(group.layer_names) * (group.manager_config.params.sliding_window - 1) for group in groups
        )
        if policy.horizon_windows:
            reach = min(reach, policy.horizon_windows * policy.window - 1)
        return cls(reach, reach + rewind_margin(policy.window), alignment)

    def plan(self, request: Request, num_computed_tokens: int) -> Jump | None:
        if request.prompt_embeds is not None:
            return None
        # The bound on cache hits is the first token whose logits are needed, prompt logprobs included.
        run_up = self.run_up + rewound_tokens(request.sampling_params.extra_args)
        target = round_down(request.get_max_cache_hit_length() - run_up, self.alignment)
        departure = round_up(max(request.block_hashes.pinned_tokens, num_computed_tokens + 1), self.alignment)
        # Some models must compute an item in one step, and would never reach a departure inside it.
        if item := item_across(request, departure):
            departure = item.stop
        return Jump(departure, target) if target > departure else None
