"""Tiny targets with a draft for each method of speculation.

Each builder takes a folder, and returns the target's path and the `speculative_config`.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.tiny import DEFAULTS, tiny_model

WIDTH = DEFAULTS["hidden_size"]
LAYER = "model.layers.0."
GLM = {
    "head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 0,
}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}


def weights_of(model):
    return load_file(f"{model}/model.safetensors")


def first_layer(weights, prefix):
    return {
        prefix + name.removeprefix(LAYER): value.clone() for name, value in weights.items() if LAYER in name
    }


def save(folder, like, weights):
    shutil.copytree(like, folder)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def with_few_words(model):
    """Weights that nearly always pick one of two tokens, so that even a random draft is often right."""
    weights = weights_of(model)
    head = weights["lm_head.weight"]
    words = torch.stack([head[10], -head[10]])
    head *= 0.03
    head[10:12] = words
    return weights


def llama(folder):
    return save(folder / "target", tiny_model(), with_few_words(tiny_model()))


def ngram(folder):
    return llama(folder), {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def ngram_gpu(folder):
    target, config = ngram(folder)
    return target, {**config, "method": "ngram_gpu"}


def suffix(folder):
    """The interpreter's time grows with the depth."""
    return llama(folder), {"method": "suffix", "suffix_decoding_max_tree_depth": 4}


def draft_model(folder):
    """The target without its second layer, and with a shorter context."""
    target, like = llama(folder), tiny_model(num_hidden_layers=1, max_position_embeddings=128)
    weights = {name: value for name, value in weights_of(target).items() if ".layers.1." not in name}
    return target, {"method": "draft_model", "model": save(folder / "draft", like, weights)}


def eagle_head(folder, like, fc):
    weights = first_layer(weights_of(like), "layers.0.")
    del weights["layers.0.input_layernorm.weight"]
    return {"method": "eagle", "model": save(folder / "draft", like, {**weights, "fc.weight": fc})}


def eagle(folder, **config):
    like = tiny_model(seed=1, num_hidden_layers=1, **config)
    return llama(folder), eagle_head(folder, like, _random(WIDTH, 2 * WIDTH))


def eagle3(folder):
    like = tiny_model(seed=1, num_hidden_layers=1, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    weights = first_layer(weights_of(like), "midlayer.")
    for name in ("q_proj", "k_proj", "v_proj"):
        rows = len(weights[f"midlayer.self_attn.{name}.weight"])
        weights[f"midlayer.self_attn.{name}.weight"] = _random(rows, 2 * WIDTH)
    weights |= {
        "midlayer.hidden_norm.weight": torch.ones(WIDTH),
        "norm.weight": torch.ones(WIDTH),
        "fc.weight": _random(WIDTH, 3 * WIDTH),
        "lm_head.weight": with_few_words(like)["lm_head.weight"],
    }
    return llama(folder), {"method": "eagle3", "model": save(folder / "draft", like, weights)}


def with_mtp_layers(folder, like, weights, eh_proj):
    """Each is a copy of the target's first layer. They follow its last."""
    config = json.loads(Path(like, "config.json").read_text())
    for index in range(config["num_nextn_predict_layers"]):
        own = {name: torch.ones(WIDTH) for name in ("enorm", "hnorm", "shared_head.norm")}
        own |= {"eh_proj": eh_proj.clone(), "shared_head.head": weights["lm_head.weight"].clone()}
        prefix = f"model.layers.{config['num_hidden_layers'] + index}."
        weights |= first_layer(weights, prefix) | {f"{prefix}{name}.weight": own[name] for name in own}
    return save(folder / "target", like, weights), {"method": "mtp"}


def mtp(folder, modules=1):
    """As in a trained model, no embedding is zero, so it shows that MTP blanks the one at position 0."""
    like = tiny_model("glm4_moe", num_nextn_predict_layers=modules, pad_token_id=None, **GLM)
    return with_mtp_layers(folder, like, with_few_words(like), _random(WIDTH, 2 * WIDTH))


def mtp_of_three_modules(folder):
    return mtp(folder, modules=3)


def gemma4_assistant(folder):
    """It has no keys of its own, and reads the target's."""
    from transformers import AutoConfig, Gemma4AssistantConfig, Gemma4AssistantForCausalLM

    like = tiny_model("gemma4_text", **GEMMA4)
    text = AutoConfig.for_model("gemma4_text", **{**DEFAULTS, **GEMMA4, "hidden_size": WIDTH // 2})
    config = Gemma4AssistantConfig(text_config=text, backbone_hidden_size=WIDTH, tie_word_embeddings=False)
    torch.manual_seed(1)
    Gemma4AssistantForCausalLM(config).save_pretrained(folder / "assistant")
    draft = save(folder / "draft", folder / "assistant", with_few_words(folder / "assistant"))
    return save(folder / "target", like, with_few_words(like)), {"method": "mtp", "model": draft}


def eagle_mirror(folder):
    """A target of one layer, and a head that is that layer and ignores the target's hidden states."""
    like = tiny_model(num_hidden_layers=1)
    target = save(folder / "target", like, _with_normalised_embeddings(like))
    return target, eagle_head(folder, like, torch.eye(WIDTH, 2 * WIDTH))


def mtp_mirror(folder, modules=1):
    like = tiny_model("glm4_moe", num_hidden_layers=1, num_nextn_predict_layers=modules, **GLM)
    return with_mtp_layers(folder, like, _with_normalised_embeddings(like), torch.eye(WIDTH, 2 * WIDTH))


def mtp_mirror_of_three_modules(folder):
    return mtp_mirror(folder, modules=3)


def _with_normalised_embeddings(model):
    """Then it does not matter that a head has a norm more or less than the layer that it copies."""
    weights, name = weights_of(model), "model.embed_tokens.weight"
    return {**weights, name: torch.rms_norm(weights[name], [WIDTH])}


def _random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))) / 10
