"""The configs of models with two attention layers, whose heads are those of real ones."""


def _config(architecture, model_type, heads, kv_heads, head_size, **settings):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "vocab_size": 2048,
        "hidden_size": 1024,
        "intermediate_size": 1024,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": 32768,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
        **settings,
    }


LOCAL_THEN_GLOBAL = ["sliding_attention", "full_attention"]

LATENT = {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 2}
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}
SCALE = {"beta": 0.1, "original_max_position_embeddings": 8192}

MODELS = {
    "deepseek": _config(
        "DeepseekV3ForCausalLM", "deepseek_v3", 16, 16, 64, rope_parameters=DEEPSEEK_YARN, **LATENT
    ),
    "glm-4.7-flash": _config(
        "Glm4MoeLiteForCausalLM",
        "glm4_moe_lite",
        20,
        20,
        64,
        qk_nope_head_dim=192,
        v_head_dim=256,
        # vLLM's class needs a layer of experts.
        **LATENT | {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    ),
    # vLLM runs Llama through its Transformers backend, and the others through code of its own.
    "llama-1b": _config("LlamaForCausalLM", "llama", 32, 8, 64),
    "llama-8b": _config("LlamaForCausalLM", "llama", 32, 8, 128),
    "llama-8b-eagle": _config("LlamaForCausalLM", "llama", 32, 8, 128, num_hidden_layers=1),
    "qwen3": _config("Qwen3ForCausalLM", "qwen3", 32, 8, 128),
    "qwen3-draft": _config("Qwen3ForCausalLM", "qwen3", 16, 8, 128, num_hidden_layers=1),
    "qwen3.5": _config(
        "Qwen3_5ForCausalLM",
        "qwen3_5_text",
        16,
        4,
        256,
        layer_types=["linear_attention", "full_attention"] * 2,
        num_hidden_layers=4,
    ),
    "gpt-oss": _config(
        "GptOssForCausalLM",
        "gpt_oss",
        64,
        8,
        64,
        layer_types=LOCAL_THEN_GLOBAL,
        sliding_window=128,
        num_local_experts=4,
        num_experts_per_tok=2,
        max_position_embeddings=131072,
    ),
    "bloom": _config("BloomForCausalLM", "bloom", 8, 8, 128, n_head=8, n_layer=2),
    "ministral": _config(
        "MistralForCausalLM", "mistral", 32, 8, 128, sliding_window=None, llama_4_scaling=SCALE
    ),
    "mistral-large": _config(
        "DeepseekV3ForCausalLM", "deepseek_v3", 32, 32, 64, llama_4_scaling=SCALE, **LATENT
    ),
    "llama4": _config(
        "Llama4ForCausalLM",
        "llama4_text",
        40,
        8,
        128,
        no_rope_layers=[1, 0],
        attention_chunk_size=2048,
        # No experts, which would need FlashInfer.
        interleave_moe_layer_step=3,
        intermediate_size_mlp=1024,
    ),
    "mimo-v2": _config(
        "MiMoV2FlashForCausalLM",
        "mimo_v2_flash",
        32,
        2,
        192,
        v_head_dim=128,
        layer_types=LOCAL_THEN_GLOBAL,
        hybrid_layer_pattern=[1, 0],
        swa_num_attention_heads=32,
        swa_num_key_value_heads=4,
        swa_head_dim=192,
        swa_v_head_dim=128,
        sliding_window_size=128,
        add_swa_attention_sink_bias=True,
        partial_rotary_factor=0.334,
        layernorm_epsilon=1e-5,
    ),
    "gemma4": _config(
        "Gemma4ForCausalLM",
        "gemma4_text",
        8,
        2,
        256,
        layer_types=LOCAL_THEN_GLOBAL,
        sliding_window=512,
        global_head_dim=512,
        hidden_size_per_layer_input=0,
    ),
}
# Stock vLLM keeps three M-RoPE positions for every possible token, in pinned host memory.
YARN_MROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e7,
    "factor": 4.0,
    "original_max_position_embeddings": 8192,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
MODELS["qwen3.5-yarn"] = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "text_config": MODELS["qwen3.5"] | {"rope_parameters": YARN_MROPE},
    "vision_config": {"depth": 1, "out_hidden_size": 1024},
}
MODELS["gemma3-vision"] = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "dtype": "bfloat16",
    "text_config": _config(
        "Gemma3ForCausalLM", "gemma3_text", 32, 16, 128, layer_types=LOCAL_THEN_GLOBAL, sliding_window=1024
    ),
    "vision_config": {"num_hidden_layers": 1, "image_size": 64, "patch_size": 8},
    "mm_tokens_per_image": 16,
}
