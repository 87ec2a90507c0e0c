"""StreamingLLM as its paper describes it, on Hugging Face models. Shares no code with the product.

Each layer keeps a rolling cache of unrotated keys. For every new token it evicts the oldest entry after the
sinks, numbers what is left from 0, and rotates keys and query at those numbers, in float64.
"""

import contextlib
import functools
import math
from dataclasses import dataclass
from unittest import mock

import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
)
from transformers.models.bloom.modeling_bloom import BloomAttention, build_alibi_tensor

ADJACENT_PAIR_MODELS = {
    "gptj",
    "glm",
    "glm4",
    "cohere",
    "cohere2",
    "ernie4_5",
    "helium",
    "deepseek_v2",
    "llama4_text",
}


def auto_class_for(config):
    if hasattr(config, "vision_config"):
        return AutoModelForImageTextToText
    return AutoModelForSeq2SeqLM if hasattr(config, "audio_config") else AutoModelForCausalLM


@functools.lru_cache(maxsize=4)
def load_model(model_path):
    """The float32 model, shared between calls: copy it before changing it."""
    auto_class = auto_class_for(AutoConfig.from_pretrained(model_path))
    return auto_class.from_pretrained(model_path, dtype=torch.float32, attn_implementation="eager").eval()


@torch.inference_mode()
def oracle_logprobs(
    model_path,
    token_ids,
    sink_tokens,
    window,
    *,
    full_layers=(),
    rerotate=True,
    kv_transform=None,
    trained_length=None,
    rope_length=None,
):
    """Logprobs `[len(token_ids), vocab]`: row i predicts token i + 1.

    model_path: a folder, a hub name, or a loaded Hugging Face model.
    rerotate: False leaves the sinks at their text positions, a control that must fail.
    kv_transform: applied to keys, rotated at text positions as vLLM stores them, and to values.
    trained_length: T, by default from the model's config.
    rope_length: the length that picks LongRoPE and dynamic frequencies, by default sinks plus window.
    """
    model = model_path if isinstance(model_path, torch.nn.Module) else load_model(str(model_path))
    config = model.config.get_text_config()
    rope_length = rope_length or sink_tokens + window
    attention = RollingAttention(
        config,
        frequencies_of(model, rope_length),
        sink_tokens,
        window,
        trained_length or trained_length_of(config, rope_length),
        full_layers,
        rerotate,
        kv_transform,
    )
    AttentionInterface.register("oracle", attention)
    tokens = torch.tensor([list(token_ids)])
    implementation, config._attn_implementation = config._attn_implementation, "oracle"
    try:
        # At position 0 the model's own RoPE turns nothing, so attention receives unrotated queries and keys.
        with positions_left_to(attention, model):
            logits = model(tokens, position_ids=torch.zeros_like(tokens), use_cache=False).logits
    finally:
        config._attn_implementation = implementation
    return logits[0].float().log_softmax(-1)


def positions_left_to(attention, model):
    """BLOOM takes no attention function, and Llama 4 and Falcon count positions by themselves."""

    def bloom_forward(module, hidden_states, residual, **options):
        output, _ = attention(module, *module._reshape(module.query_key_value(hidden_states)), None)
        return module.dense(output.flatten(-2)) + residual, None

    stack = contextlib.ExitStack()
    for module in model.modules():
        if isinstance(module, BloomAttention):
            stack.enter_context(
                mock.patch.object(module, "forward", functools.partial(bloom_forward, module))
            )
        for switch in {"attn_temperature_tuning", "use_alibi"} & vars(module).keys():
            stack.enter_context(mock.patch.object(module, switch, False))
    return stack


def trained_length_of(config, rope_length):
    rope = getattr(config, "rope_parameters", None) or {}
    length = config.max_position_embeddings
    if rope.get("rope_type") == "linear":
        return int(length * rope["factor"])
    if rope.get("rope_type") == "dynamic":
        return max(length, rope_length)
    if rope.get("rope_type") == "longrope" and rope_length <= rope["original_max_position_embeddings"]:
        return rope["original_max_position_embeddings"]
    return length


def frequencies_of(model, rope_length):
    """Radians a token, by layer type, as the model's own module sets them for a text of `rope_length`."""
    config = model.config.get_text_config()
    if config.model_type == "gptj":
        return {None: 1 / 10000 ** (torch.arange(0, config.rotary_dim, 2) / config.rotary_dim)}
    decoder = model.model if model.config.model_type == "llama4_text" else model.get_decoder()
    module = getattr(decoder, "rotary_emb", None)
    if module is None or getattr(config, "alibi", False):
        return {None: torch.zeros(0)}
    module = type(module)(config)
    if isinstance(module.rope_type, dict):
        return {layer_type: getattr(module, f"{layer_type}_inv_freq") for layer_type in module.rope_type}
    if module.rope_type in ("longrope", "dynamic"):
        module(torch.zeros(1), torch.tensor([[rope_length - 1]]))
    return {None: module.inv_freq}


@dataclass
class RollingAttention:
    config: object
    frequencies: dict
    sink_tokens: int
    window: int
    trained_length: int
    full_layers: tuple
    rerotate: bool
    kv_transform: object

    def __call__(self, module, query, key, value, attention_mask, scaling=None, **options):
        """Inputs are `[1, heads, tokens, channels]`; the output is `[1, tokens, heads, channels]`."""
        rotate = functools.partial(self.rotate, self.layer_frequencies(module))
        query, key, value = (x[0].double() for x in (query, key, value))
        if self.kv_transform:
            text_positions = torch.arange(key.shape[1])
            key = rotate(self.kv_transform(rotate(key, text_positions).float()).double(), -text_positions)
            value = self.kv_transform(value.float()).double()
        key, value = (x.repeat_interleave(len(query) // len(key), dim=0) for x in (key, value))
        query = query * (query.shape[-1] ** -0.5 if scaling is None else scaling)
        sinks, window = self.layer_cache(module, options, num_tokens=query.shape[1])
        chunk, slopes = self.layer_chunk(module), self.alibi_slopes(query)

        cache, outputs = [], []
        for token in range(query.shape[1]):
            if chunk and token % chunk == 0:
                cache.clear()
            cache.append(token)
            if len(cache) > sinks + window:
                del cache[sinks]
            positions = torch.arange(len(cache)) if self.rerotate else torch.tensor(cache)
            keys = rotate(key[:, cache], positions)
            last = int(positions[-1])
            place = min(last, self.trained_length - 1) if self.rerotate else last
            scaled = query[:, [token]] * self.query_scale(module, place)
            scores = rotate(scaled, positions[-1:]) @ keys.mT - slopes * (last - positions)
            if place < last:
                # Sinks that have left the window are never further away than the model was trained for.
                left = max(0, len(cache) - window)
                capped_query = rotate(scaled, torch.tensor([place]))
                scores[..., :left] = capped_query @ keys[:, :left].mT - slopes * (place - positions[:left])
            outputs.append(_softmax(scores, options) @ value[:, cache])
        return torch.cat(outputs, dim=1).transpose(0, 1)[None].float().contiguous(), None

    def layer_cache(self, module, options, num_tokens):
        """Local layers keep their own window. One that every layer shares is just the model's context."""
        if chunk := self.layer_chunk(module):
            return 0, chunk
        own_window = options.get("sliding_window")
        has_global_layers = "full_attention" in (getattr(self.config, "layer_types", None) or ())
        if own_window and has_global_layers and own_window < self.trained_length:
            return 0, own_window
        return (0, num_tokens) if module.layer_idx in self.full_layers else (self.sink_tokens, self.window)

    def layer_chunk(self, module):
        """Llama 4's layers with RoPE forget everything at the start of each chunk."""
        is_chunked = self.config.model_type == "llama4_text" and module.use_rope
        return self.config.attention_chunk_size if is_chunked else None

    def query_scale(self, module, position):
        config = self.config
        if scaling := getattr(config, "llama_4_scaling", None):
            return 1 + scaling["beta"] * math.log1p(position // scaling["original_max_position_embeddings"])
        if getattr(config, "attn_temperature_tuning", False) and not module.use_rope:
            return 1 + config.attn_scale * math.log1p((position + 1) // config.floor_scale)
        return 1

    def alibi_slopes(self, query):
        """What each head's score loses for each token of distance."""
        if self.config.model_type != "bloom" and not getattr(self.config, "alibi", False):
            return 0
        slopes = build_alibi_tensor(torch.ones(1, 2), len(query), torch.float64)[..., 1:]
        return slopes if self.config.model_type == "bloom" else slopes * query.shape[-1] ** -0.5

    def layer_frequencies(self, module):
        is_cohere_global = self.config.model_type == "cohere2" and module.sliding_window is None
        if is_cohere_global or not getattr(module, "use_rope", True):
            return torch.zeros(0)
        return self.frequencies[
            None if None in self.frequencies else self.config.layer_types[module.layer_idx]
        ]

    def rotate(self, frequencies, heads, positions):
        """Each pair of channels is a complex number, multiplied by exp(i * position * frequency)."""
        pairs = len(frequencies)
        # Latent attention turns the end of a head.
        start = getattr(self.config, "qk_nope_head_dim", 0)
        before, turning, still = heads.tensor_split((start, start + 2 * pairs), dim=-1)
        by_pair = positions if positions.ndim == 2 else positions[:, None]
        factors = torch.exp(1j * (by_pair * frequencies.double()))
        if self.config.model_type in ADJACENT_PAIR_MODELS:
            turned = torch.complex(turning[..., 0::2], turning[..., 1::2]) * factors
            return torch.cat((before, torch.view_as_real(turned).flatten(-2), still), dim=-1)
        turned = torch.complex(turning[..., :pairs], turning[..., pairs:]) * factors
        return torch.cat((before, turned.real, turned.imag, still), dim=-1)


def _softmax(scores, options):
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if (learned_sinks := options.get("s_aux")) is None:
        return scores.softmax(-1)
    return torch.cat((scores, learned_sinks.view(-1, 1, 1)), dim=-1).softmax(-1)[..., :-1]
