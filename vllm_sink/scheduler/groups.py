"""Refuses KV cache groups that the policy cannot bound."""

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import KVCacheGroup

from vllm_sink.policy import PolicyError, SinkPolicy
from vllm_sink.scheduler.block_manager import SinkManager, is_pinning


def check_kv_cache_groups(groups: list[KVCacheGroup], policy: SinkPolicy) -> None:
    """vLLM may regroup layers after the workers converted them."""
    expected = (SinkManager, MambaManager, *([FullAttentionManager] if policy.full_layers else []))
    for group in groups:
        if not issubclass(group.manager_cls, expected):
            raise PolicyError(
                f"{group.layer_names[0]} would keep its KV cache in a {group.manager_cls.__name__}, which "
                "the sink policy does not bound. Drop --disable-hybrid-kv-cache-manager if it is set; "
                "otherwise serve this model without --kv-policy sink."
            )
    if not any(map(is_pinning, groups)):
        raise PolicyError(
            "No layer is left for the sink policy to evict from. Name fewer --kv-full-layers, and drop "
            "--disable-hybrid-kv-cache-manager if it is set."
        )
