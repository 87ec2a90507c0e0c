"""Describes a model's layers from its config, and lets the engine's own planning size the pool."""

from vllm.config import VllmConfig
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, get_kv_quant_mode

from vllm_sink.policy import SinkPolicy
from vllm_sink.scheduler.block_manager import SinkManager
from vllm_sink.scheduler.capacity import fit_streams
from vllm_sink.tools.errors import UserError

# Large enough for any one stream, so that a row has its bytes even where it does not fit.
BOUNDLESS_BYTES = 2**50


def check_plannable(config: VllmConfig) -> None:
    model = config.model_config
    layer_types = set(getattr(model.hf_text_config, "layer_types", None) or ())
    obstacles = {
        "recurrent layers": model.is_hybrid,
        "layers of these kinds": layer_types - {"full_attention", "sliding_attention"},
        "pipeline stages": config.parallel_config.pipeline_parallel_size > 1,
        "a speculative draft": config.speculative_config is not None,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise UserError(
            f"plan cannot size {obstacle} from the config of {model.model}. Start the server: its start-up "
            "line says how many streams fit."
        )


def fit(config: VllmConfig, pool_bytes: int) -> tuple[int, int]:
    """The KV bytes of a stream at steady state, and how many such streams the pool holds."""
    model = config.model_config
    # The last layers of some models read the cache of earlier ones.
    num_sharing = getattr(model.hf_text_config, "num_kv_shared_layers", None) or 0
    indices = range(model.get_total_num_hidden_layers() - num_sharing)
    layers = {f"model.layers.{index}.attn": _layer(config, index) for index in indices}
    resolve_kv_cache_layout(config, [["LBNHC"]], layers.values())
    groups = get_global_kv_cache_groups(config, [layers])
    try:
        return fit_streams(config, plan_kv_cache(config, [layers], [pool_bytes], groups)[0])
    except ValueError:
        return fit_streams(config, plan_kv_cache(config, [layers], [BOUNDLESS_BYTES], groups)[0])[0], 0


def _layer(config: VllmConfig, index: int) -> KVCacheLayerConfig:
    """As the loaded layer would describe itself, after worker/convert.py."""
    model, cache = config.model_config, config.cache_config
    shape = model.model_arch_config[index]
    spec = AttentionSpec(
        block_size=cache.block_size,
        num_kv_heads=model.get_num_kv_heads(config.parallel_config, shape),
        head_size=shape.head_size,
        head_size_v=shape.head_size,
        dtype=kv_cache_dtype_str_to_dtype(cache.cache_dtype, model),
        kv_quant_mode=get_kv_quant_mode(cache.cache_dtype),
    )
    layer_types = getattr(model.hf_text_config, "layer_types", None)
    is_sliding = layer_types and layer_types[index] == "sliding_attention"
    window = model.get_sliding_window() if is_sliding else cache.sliding_window
    policy = SinkPolicy.of(config)
    if policy is None:
        if window:
            return SlidingWindowManager.layer_config(spec, sliding_window=window)
        return FullAttentionManager.layer_config(spec)
    if policy.is_global(window, cache.sliding_window):
        return SinkManager.layer_config(spec, sliding_window=policy.window, sink_tokens=policy.sink_tokens)
    return SinkManager.layer_config(spec, sliding_window=window, sink_tokens=None)
