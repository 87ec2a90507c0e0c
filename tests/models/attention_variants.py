"""Tiny models whose attention is not plain RoPE over keys and values of one size."""

from families import SHAPE, TRAINED, rope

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

# Name: (Hugging Face model type, config). Kimi K2 is a DeepSeek V3.
VARIANTS = {
    "deepseek-v2": ("deepseek_v2", {**DEEPSEEK, "q_lora_rank": None}),
    "deepseek-v3": ("deepseek_v3", {**DEEPSEEK, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}),
    "glm-4.7-flash": ("glm4_moe_lite", {**LATENT, **ROUTED, **rope(), "v_head_dim": 24}),
    "minicpm3": ("minicpm3", {**LATENT, **rope(), "dim_model_base": 64, "scale_emb": 1}),
}
