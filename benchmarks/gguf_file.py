"""Writes a Llama model with SmolLM's kind of tokenizer in llama.cpp's format."""

import json
from pathlib import Path

import gguf
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from vllm_sink.tools.errors import UserError
from vllm_sink.tools.loading import loading

WEIGHT_TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "float16": gguf.GGMLQuantizationType.F16,
}


def write_gguf(model: str, dtype: str, path: Path) -> None:
    if dtype not in WEIGHT_TYPES:
        raise UserError(f"A set-up begins with one of {', '.join(WEIGHT_TYPES)}, not {dtype!r}.")
    with loading(model):
        config = AutoConfig.from_pretrained(model)
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise UserError(f"{model} is not a Llama model with plain RoPE, as the SmolLM2 models are.")
    disable_progress_bar()
    writer = gguf.GGUFWriter(path, "llama")
    _describe_shape(writer, config)
    _describe_tokenizer(writer, model, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # A tied output layer is not listed, and llama.cpp then ties it too.
    for name, weight in AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).named_parameters():
        values = weight.detach()
        if ".q_proj." in name or ".k_proj." in name:
            # llama.cpp turns neighbouring channels together, and Transformers those half a head apart.
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        kind = WEIGHT_TYPES[dtype if values.ndim == 2 else "float32"]
        writer.add_tensor(
            names.get_name(name, try_suffixes=(".weight", ".bias")),
            gguf.quantize(values.numpy(), kind),
            raw_dtype=kind,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_shape(writer: gguf.GGUFWriter, config: AutoConfig) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _describe_tokenizer(writer: gguf.GGUFWriter, model: str, config: AutoConfig) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    token_ids, special = range(config.vocab_size), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(token_ids)))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in token_ids]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
