"""Tiny random-weight versions of the model families, trained for 64 tokens or a small multiple."""

import copy

import torch
from support.oracle import auto_class_for
from support.tiny import VOCAB_SIZE, byte_tokenizer
from transformers import AutoConfig

TRAINED = 64

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": TRAINED,
    # Large weights make attention sharp, so that a misplaced token moves the logits.
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GQA = {**SHAPE, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LOCAL_THEN_GLOBAL = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def rope(rope_type="default", **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1000.0, **parameters}}


def longrope(pairs, **parameters):
    """Trained for 32 tokens with the short factors and 64 with the long ones."""
    factors = {
        "short_factor": [1 + pair / 10 for pair in range(pairs)],
        "long_factor": [1.5 + pair for pair in range(pairs)],
    }
    original = {"original_max_position_embeddings": 32}
    return {**original, **rope("longrope", **factors, **original, **parameters)}


def with_vision(text, **vision):
    return {"text_config": text, "vision_config": vision}


LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
)
YARN = rope("yarn", factor=4.0, beta_fast=32.0, beta_slow=1.0, original_max_position_embeddings=16)
LINEAR = {**rope("linear", factor=2.0), "max_position_embeddings": 32}
DYNAMIC = {**rope("dynamic", factor=2.0), "max_position_embeddings": 32}
MISTRAL = {**GQA, "sliding_window": None}
GEMMA3 = {
    **GQA,
    **LOCAL_THEN_GLOBAL,
    "query_pre_attn_scalar": 8,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    },
}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN3_5 = {
    **GQA,
    **RECURRENT,
    **rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True),
}

MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 8,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 16,
}

# As in the published configs. vLLM reads them, and Transformers has no defaults for them.
LFM2_SIZES = {"conv_dim": 64, "block_dim": 64, "block_ff_dim": 64}

# Name: (Hugging Face model type, config).
SERVED = {
    "llama2": ("llama", {**SHAPE, **rope()}),
    "llama3": ("llama", {**GQA, **LLAMA3}),
    "llama-linear": ("llama", {**GQA, **LINEAR}),
    "llama-dynamic": ("llama", {**GQA, **DYNAMIC}),
    "mistral": ("mistral", MISTRAL),
    "mistral-llama3": ("mistral", {**MISTRAL, **LLAMA3}),
    "mistral-linear": ("mistral", {**MISTRAL, **LINEAR}),
    "mistral-dynamic": ("mistral", {**MISTRAL, **DYNAMIC}),
    "mistral-windowed": ("mistral", {**GQA, "sliding_window": 50}),
    "mixtral": ("mixtral", {**GQA, **LOCAL_EXPERTS}),
    "qwen2-yarn": ("qwen2", {**GQA, **YARN}),
    "qwen2-moe": ("qwen2_moe", {**GQA, **EXPERTS, "shared_expert_intermediate_size": 32}),
    "qwen3-yarn": ("qwen3", {**GQA, **YARN}),
    "qwen3-moe": ("qwen3_moe", {**GQA, **EXPERTS}),
    "phi2": ("phi", {**SHAPE, **rope(partial_rotary_factor=0.5)}),
    "phi3": ("phi3", {**SHAPE, **longrope(8)}),
    "phi4-mini": ("phi3", {**GQA, **longrope(6, partial_rotary_factor=0.75)}),
    "gpt-neox": ("gpt_neox", {**SHAPE, **rope(partial_rotary_factor=0.25)}),
    "gpt-j": ("gptj", {**SHAPE, "rotary_dim": 8}),
    "glm": ("glm", GQA),
    "glm4": ("glm4", GQA),
    "glm4-moe": ("glm4_moe", {**GQA, **EXPERTS, "n_routed_experts": 4}),
    "smollm3": ("smollm3", {**GQA, "no_rope_layers": [1, 0]}),
    "cohere2": ("cohere2", {**GQA, **LOCAL_THEN_GLOBAL, "logit_scale": 1.0}),
    "olmo3": ("olmo3", {**GQA, **LOCAL_THEN_GLOBAL}),
    "gemma2": (
        "gemma2",
        {**GQA, **LOCAL_THEN_GLOBAL, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-vision": (
        "gemma3",
        with_vision(GEMMA3, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2),
    ),
    "gemma4": (
        "gemma4_text",
        {
            **GQA,
            "num_hidden_layers": 4,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "global_head_dim": 32,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "hidden_size_per_layer_input": 8,
        },
    ),
    "gpt-oss": ("gpt_oss", {**GQA, **LOCAL_EXPERTS, **LOCAL_THEN_GLOBAL, **YARN}),
    "qwen3-next": ("qwen3_next", {**GQA, **RECURRENT, **EXPERTS, "shared_expert_intermediate_size": 32}),
    "qwen3.5": ("qwen3_5", with_vision(QWEN3_5, **QWEN_VISION)),
    "qwen3-vl": (
        "qwen3_vl",
        with_vision(
            {**GQA, **rope(mrope_section=[4, 2, 2], mrope_interleaved=True)},
            **QWEN_VISION,
            deepstack_visual_indexes=[0],
        ),
    ),
    "qwen2-vl": (
        "qwen2_vl",
        with_vision(
            {**GQA, **rope(mrope_section=[2, 3, 3])}, depth=1, embed_dim=32, hidden_size=64, num_heads=2
        ),
    ),
    "nemotron-h": (
        "nemotron_h",
        {
            **{key: value for key, value in GQA.items() if key != "num_hidden_layers"},
            "hybrid_override_pattern": "M*-M*",
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 8,
            "n_groups": 2,
            "chunk_size": 16,
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {
            **GQA,
            **MAMBA,
            **LOCAL_EXPERTS,
            "mamba_n_groups": 1,
            "shared_intermediate_size": 32,
            "layer_types": ["mamba", "attention"],
            "position_embedding_type": "nope",
        },
    ),
    "falcon-h1": ("falcon_h1", {**GQA, **MAMBA, **rope(), "mamba_d_ssm": 128}),
    "lfm2": ("lfm2", {**GQA, **rope(), "layer_types": ["conv", "full_attention"], **LFM2_SIZES}),
    "minimax-m2": (
        "minimax_m2",
        {
            **GQA,
            **LOCAL_EXPERTS,
            **rope(),
            "rotary_dim": 16,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        },
    ),
    "granite": ("granite", {**GQA, **rope(), "attention_multiplier": 0.2}),
    "falcon": ("falcon", {**SHAPE, **rope()}),
    "seed-oss": ("seed_oss", {**GQA, **rope()}),
    "olmo2": ("olmo2", {**GQA, **rope()}),
    "nemotron": ("nemotron", {**GQA, **rope(partial_rotary_factor=0.5)}),
    "ernie4.5": ("ernie4_5", {**GQA, **rope()}),
    "cohere": ("cohere", {**GQA, **rope(), "logit_scale": 1.0}),
    "exaone4": ("exaone4", {**MISTRAL, **rope(), "layer_types": ["full_attention"] * 2}),
    "starcoder2": ("starcoder2", {**GQA, **rope()}),
    # vLLM takes the query scale only from Mistral's own format; attention_variants.py has that.
    "ministral3": ("ministral3", {**MISTRAL, **rope(**YARN["rope_parameters"], llama_4_scaling_beta=0.0)}),
}


def make_config(model_type, settings):
    return AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def make_model(model_type, settings):
    torch.manual_seed(0)
    config = make_config(model_type, settings)
    model = auto_class_for(config).from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        # Norm weights, biases and learned sinks start out uniform, which would hide a mix-up of channels.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def save_model(folder, model_type, settings):
    make_model(model_type, settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def with_heads_of_32(settings):
    """The same model with heads twice as wide, which is the least that vLLM's Triton attention takes."""
    doubled = {"hidden_size", "head_dim", "global_head_dim", "rotary_dim", "out_hidden_size"}
    doubled |= {"mamba_d_head", "mamba_d_ssm", "conv_dim", "block_dim"}

    def widen(key, value):
        if isinstance(value, dict):
            return with_heads_of_32(value)
        if key == "mrope_section":
            return [2 * pairs for pairs in value]
        return 2 * value if key in {*doubled, "short_factor", "long_factor"} else value

    return {key: widen(key, value) for key, value in settings.items()}
