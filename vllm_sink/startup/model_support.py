"""What a model's config says about serving it under the sink policy. The loaded model is checked in rope/."""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_sink.policy import PolicyError

_SPARSE_SETTINGS = ("index_topk", "compress_ratios")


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
    if not config.model_config.use_mla:
        return
    if (cache_dtype := config.cache_config.cache_dtype) not in ("auto", "float16", "bfloat16"):
        yield f"a {cache_dtype} cache of latents (MLA), which it cannot read", "Set --kv-cache-dtype bfloat16"
    if config.lora_config is not None:
        yield "LoRA on latent attention (MLA), as it expands latents without adapters", "Drop --enable-lora"


def _unsupported_trait(model_config: ModelConfig) -> str | None:
    config = model_config.hf_text_config
    traits = {
        "it pools its input and generates no stream": model_config.runner_type == "pooling",
        "it is an encoder-decoder model": model_config.is_encoder_decoder,
        "its attention is not causal": model_config.is_diffusion or not getattr(config, "is_causal", True),
        "it has no attention layers, so its memory is constant already": model_config.is_attention_free,
        "it uses ALiBi, whose bias on pinned tokens would grow with the stream": model_config.uses_alibi,
        "its sparse attention picks from the whole history, by an index that the policy cannot evict from": any(
            getattr(config, setting, None) for setting in _SPARSE_SETTINGS
        ),
        "it mixes latent attention (MLA) with recurrent layers or M-RoPE, which is not tested with it": (
            model_config.use_mla and (model_config.is_hybrid or model_config.uses_mrope)
        ),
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
    return names_rope or model_config.is_hybrid or settings.get("model_type") == "chatglm"
