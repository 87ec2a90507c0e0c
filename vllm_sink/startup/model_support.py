"""What a model's config says about serving it under the sink policy. The loaded model is checked in rope/."""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_sink.policy import PolicyError

_SPARSE_SETTINGS = ("index_topk", "compress_ratios")
# The trial run would find these too, but only once their weights are loaded.
_NORMED_AFTER_ROPE = ("hunyuan_v1_dense", "hunyuan_v1_moe")
_UNTUNED_LENGTH = 32768


def refusal(model_config: ModelConfig, cause: str) -> PolicyError:
    return PolicyError(
        f"--kv-policy sink cannot serve {model_config.model} ({model_config.architecture}): {cause}. "
        "Drop --kv-policy sink, or choose a model from docs/models.md."
    )


def trained_length(model_config: ModelConfig, cache: int | None = None) -> int:
    """The context that the model's RoPE covers when the model sees `cache` tokens (default: --max-model-len).

    Call it before `max_model_len` is raised to the stream limit.
    """
    cache = cache or model_config.max_model_len
    declared, _ = model_config.model_arch_config.derived_max_model_len_and_key
    if declared == float("inf"):
        return model_config.max_model_len
    lengths = [
        _length_covered(rope, int(declared), cache, model_config.hf_text_config.model_type)
        for rope in iter_rope_parameters(model_config.hf_text_config)
    ]
    return max(lengths, default=int(declared))


def _length_covered(rope: dict, declared: int, cache: int, model_type: str) -> int:
    # Gemma 3 declares its length after scaling; other linear and dynamic configs declare it before.
    stretched = declared if "gemma3" in model_type else int(declared * (rope.get("factor") or 1))
    match rope["rope_type"]:
        case "longrope" if cache <= rope["original_max_position_embeddings"]:
            return rope["original_max_position_embeddings"]
        case "dynamic":
            return min(max(declared, cache), stretched)
        case "linear" | "ntk":
            return stretched
    return declared


def scales_queries(model_config: ModelConfig) -> bool:
    """Whether the model may multiply each query by a factor that grows with its position."""
    config = model_config.hf_text_config
    return bool(getattr(config, "llama_4_scaling", None)) or hasattr(config, "attn_temperature_tuning")


def settle_temperature_tuning(model_config: ModelConfig) -> None:
    """Llama 4 turns it on by `max_model_len`. Call this before that is raised to the stream limit."""
    if hasattr(model_config.hf_text_config, "attn_temperature_tuning"):
        given = model_config.try_get_generation_config().get("attn_temperature_tuning")
        default = model_config.max_model_len > _UNTUNED_LENGTH if given is None else given
        overrides = model_config.override_generation_config
        model_config.override_generation_config = {"attn_temperature_tuning": default, **overrides}


def has_narrow_values(model_config: ModelConfig) -> bool:
    """Whether values are cached with fewer channels than keys."""
    config = model_config.hf_text_config
    value_size = getattr(config, "v_head_dim", None)
    return not hasattr(config, "kv_lora_rank") and value_size not in (None, model_config.get_head_size())


def shared_window(config: VllmConfig) -> int | None:
    """The window that all layers have, if any. MiMo-V2's config can pass for one until it is loaded."""
    has_global_layers = 0 in (getattr(config.model_config.hf_text_config, "hybrid_layer_pattern", None) or ())
    return None if has_global_layers else config.cache_config.sliding_window


def check_model(model_config: ModelConfig) -> None:
    """Refuse a model that cannot be served exactly."""
    if cause := _unsupported_trait(model_config):
        raise refusal(model_config, cause)


def find_model_conflicts(config: VllmConfig) -> Iterator[tuple[str, str]]:
    """Settings that the policy serves with other models, each as its cause and the way out."""
    speculation = config.speculative_config
    draft = speculation and speculation.draft_model_config
    if speculation and (config.model_config.use_mla or (draft and draft.use_mla)):
        yield (
            "speculation on latent attention (MLA), which is not tested with it",
            "Drop --speculative-config",
        )
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    if cache_dtype not in ("auto", "float16", "bfloat16") and (model.use_mla or has_narrow_values(model)):
        content = "latents (MLA)" if model.use_mla else "values narrower than keys"
        yield (
            f"{content} cached as {cache_dtype}, which is not tested with it",
            "Set --kv-cache-dtype bfloat16",
        )
    if model.use_mla and config.lora_config is not None:
        yield "LoRA on latent attention (MLA), as it expands latents without adapters", "Drop --enable-lora"


def _unsupported_trait(model_config: ModelConfig) -> str | None:
    config = model_config.hf_text_config
    traits = {
        "it pools its input and generates no stream": model_config.runner_type == "pooling",
        "it is an encoder-decoder model": model_config.is_encoder_decoder,
        "its attention is not causal": model_config.is_diffusion or not getattr(config, "is_causal", True),
        "it has no attention layers, so its memory is constant already": model_config.is_attention_free,
        "its sparse attention picks tokens from the whole history, which a window would override": any(
            getattr(config, setting, None) for setting in _SPARSE_SETTINGS
        ),
        "it mixes latent attention (MLA) with recurrent layers or M-RoPE, which is not tested with it": (
            model_config.use_mla and (model_config.is_hybrid or model_config.uses_mrope)
        ),
        "a weighted norm after RoPE makes its scores depend on absolute position": (
            config.model_type in _NORMED_AFTER_ROPE
        ),
        "each of its layers attends twice, which the horizon does not count": "longcat" in config.model_type,
        "it evicts tokens by a rule of its own (R-SWA)": model_config.rswa_window,
        "it uses learned or absolute positions, which end at its trained length": not _has_relative_positions(
            model_config
        ),
    }
    return next((cause for cause, present in traits.items() if present), None)


def _has_relative_positions(model_config: ModelConfig) -> bool:
    """Hybrids may do without RoPE: their recurrent layers carry the order."""
    settings = model_config.hf_text_config.to_dict()
    names_rope = any(value and ("rope" in key or "rotary" in key) for key, value in settings.items())
    # ChatGLM's config may leave RoPE unmentioned.
    has_rope = names_rope or settings.get("model_type") == "chatglm"
    return has_rope or model_config.uses_alibi or model_config.is_hybrid


# `settle_temperature_tuning` copies its rule.
RELIES_ON = ("vllm.model_executor.models.llama4:Llama4ForCausalLM.__init__",)
