"""Tiny models whose attention is not plain RoPE over keys and values of one size."""

import torch
from models.families import GQA, SHAPE, TRAINED, longrope, make_model, rope

LATENT = {
    **SHAPE,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
}
ROUTED = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
DEEPSEEK_YARN = rope(
    "yarn",
    factor=4.0,
    beta_fast=32,
    beta_slow=1,
    mscale=1.0,
    mscale_all_dim=1.0,
    original_max_position_embeddings=TRAINED // 4,
)
DEEPSEEK = {**LATENT, **ROUTED, **DEEPSEEK_YARN}
# The scale has steps inside the cache, between it and a longer pin's, and beyond the trained length.
SCALE = {"llama_4_scaling": {"beta": 0.5, "original_max_position_embeddings": TRAINED // 4}}
MINISTRAL_YARN = rope(
    "yarn", factor=4.0, original_max_position_embeddings=TRAINED // 4, llama_4_scaling_beta=0.5
)
LLAMA4 = {
    **GQA,
    **rope(),
    "no_rope_layers": [1, 0],
    # Longer than the tests' window.
    "attention_chunk_size": 48,
    "floor_scale": 14,
    "attn_scale": 0.5,
    "num_local_experts": 2,
    "interleave_moe_layer_step": 3,
    "intermediate_size_mlp": 64,
}
MIMO = {
    **GQA,
    "head_dim": 48,
    "v_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"],
    "mlp_layer_types": ["dense", "dense"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.334},
        "full_attention": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.334},
    },
    # The same again, under the names that vLLM reads.
    "hybrid_layer_pattern": [1, 0],
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 48,
    "swa_v_head_dim": 32,
    "sliding_window_size": 11,
    "add_swa_attention_sink_bias": True,
    "swa_rope_theta": 100.0,
    "rope_theta": 1000.0,
    "partial_rotary_factor": 0.334,
    "layernorm_epsilon": 1e-5,
}
FALCON_RW = {**SHAPE, "alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}

# Name: (Hugging Face model type, config). Kimi K2 is a DeepSeek V3.
VARIANTS = {
    "deepseek-v2": ("deepseek_v2", {**DEEPSEEK, "q_lora_rank": None}),
    "deepseek-v3": ("deepseek_v3", {**DEEPSEEK, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}),
    "glm-4.7-flash": ("glm4_moe_lite", {**LATENT, **ROUTED, **rope(), "v_head_dim": 24}),
    "minicpm3": ("minicpm3", {**LATENT, **longrope(4), "dim_model_base": 64, "scale_emb": 1}),
    "mistral-large-3": ("deepseek_v2", {**DEEPSEEK, **SCALE}),
    "ministral-3": ("ministral3", {**GQA, **MINISTRAL_YARN, **SCALE}),
    "llama4": ("llama4_text", LLAMA4),
    "mimo-v2": ("mimo_v2_flash", MIMO),
    "bloom": ("bloom", SHAPE),
    "falcon-rw": ("falcon", FALCON_RW),
}
ENGINE_OPTIONS = {
    # LongRoPE models default to their short length.
    "minicpm3": {"max_model_len": TRAINED},
    "llama4": {"override_generation_config": {"attn_temperature_tuning": True}},
    # Stock vLLM gives this model's local layers one token less than Hugging Face does.
    "mimo-v2": {"hf_overrides": {"sliding_window_size": 12}},
}


def reference_model(model_type, settings):
    """Hugging Face's, but for BLOOM's GELU, which stock vLLM does not approximate."""
    model = make_model(model_type, settings)
    for module in list(model.modules()):
        if hasattr(module, "gelu_impl"):
            module.gelu_impl = torch.nn.GELU()
    return model
