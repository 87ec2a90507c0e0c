"""The oracle for streams with media. Hugging Face's classes process the items, encode them and place them.

For each token it lays out the cache anew: the pinned tokens where they were, and right after them the window,
each token of which keeps its place relative to the others. It shares no code with the product.
"""

from dataclasses import dataclass

import torch
from transformers import AttentionInterface, AutoProcessor

from support.media_models import SAMPLING_RATE
from support.oracle import RollingAttention, frequencies_of, load_model, trained_length_of


def processed(model_path, text, media):
    """The model's inputs for a prompt as vLLM takes it: a text with marks, and lists of items."""
    arguments = {"images": media.get("image")}
    if videos := media.get("video"):
        frames, metadata = map(list, zip(*videos, strict=True))
        arguments |= {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}
    if sounds := media.get("audio"):
        arguments = {"audio": sounds, "sampling_rate": SAMPLING_RATE}
    processor = AutoProcessor.from_pretrained(model_path)
    return dict(processor(text=[text], return_tensors="pt", add_special_tokens=False, **arguments))


def followed_by(inputs, token_ids):
    added, inputs = torch.tensor([token_ids], dtype=torch.int64), dict(inputs)
    fillers = {"input_ids": added, "attention_mask": added * 0 + 1}
    for name in inputs.keys() & {*fillers, "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat((inputs[name], fillers.get(name, added * 0)), dim=1)
    return inputs


@torch.inference_mode()
def media_logprobs(model_path, inputs, sink_tokens, window, *, closes_gap=True, sees_ahead=True):
    """Logprobs `[tokens, vocab]`: row i predicts token i + 1. With an option off, it must not match.

    closes_gap: False moves the window back by the number of evicted tokens, as on text.
    sees_ahead: False keeps Gemma's image tokens from seeing those that follow.
    """
    model = load_model(model_path)
    config, tokens = model.config.get_text_config(), inputs["input_ids"]
    positions, axes = torch.arange(tokens.shape[1])[None], torch.tensor([0])
    if sections := config.rope_parameters.get("mrope_section"):
        grids = {name: value for name, value in inputs.items() if "pixel" not in name}
        positions, axes = model.model.get_rope_index(**grids)[0][:, 0], _axes(config, sections)
    is_image = torch.zeros(tokens.shape[1], dtype=torch.bool)
    if sees_ahead and model.config.model_type in ("gemma3", "gemma4"):
        is_image = tokens[0] == model.config.image_token_id
    cache = sink_tokens + window
    frequencies, trained_length = frequencies_of(model, cache), trained_length_of(config, cache)
    rolling = RollingAttention(config, frequencies, sink_tokens, window, trained_length, (), True, None)
    AttentionInterface.register("oracle", _MediaAttention(rolling, positions, axes, is_image, closes_gap))
    implementation, config._attn_implementation = config._attn_implementation, "oracle"
    try:
        unturned = torch.zeros_like(positions[:, None] if sections else tokens)
        logits = model(**inputs, position_ids=unturned, use_cache=False).logits
    finally:
        config._attn_implementation = implementation
    return logits[0].float().log_softmax(-1)


def _axes(config, sections):
    """Which position each pair of channels turns by: time, height or width."""
    if not config.rope_parameters.get("mrope_interleaved"):
        return torch.tensor([axis for axis, count in enumerate(sections) for _ in range(count)])
    return torch.tensor([pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(sum(sections))])


@dataclass
class _MediaAttention:
    rolling: RollingAttention
    positions: torch.Tensor
    axes: torch.Tensor
    is_image: torch.Tensor
    closes_gap: bool

    def __call__(self, module, query, key, value, attention_mask, scaling=None, **options):
        rolling, positions = self.rolling, self.positions
        query, key, value = (x[0].double() for x in (query, key, value))
        key, value = (x.repeat_interleave(len(query) // len(key), dim=0) for x in (key, value))
        query = query * (query.shape[-1] ** -0.5 if scaling is None else scaling)
        sinks, window = rolling.layer_cache(module, options, num_tokens=query.shape[1])
        # Gemma 4's global layers stay causal.
        sees_ahead = rolling.config.model_type != "gemma4_text" or window != rolling.window

        def rotated(heads, tokens, shift):
            by_pair = (positions[:, tokens] - shift)[self.axes].T
            return rolling.rotate(rolling.layer_frequencies(module), heads[:, tokens], by_pair)

        outputs = []
        for token in range(query.shape[1]):
            last = token
            while sees_ahead and self.is_image[last : last + 2].sum() == 2:
                last += 1
            recent = list(range(max(token - window + 1, 0), last + 1))
            pinned = list(range(min(sinks, recent[0])))
            shift = max(recent[0] - sinks, 0)
            if pinned and self.closes_gap:
                shift = max(int(positions[:, recent].min() - positions[:, :sinks].max()) - 1, 0)
            capped = max(shift, int(positions[:, token].max()) - (rolling.trained_length - 1))
            scores = (
                rotated(query, [token], capped) @ rotated(key, pinned, 0).mT,
                rotated(query, [token], shift) @ rotated(key, recent, shift).mT,
            )
            outputs.append(torch.cat(scores, dim=-1).softmax(-1) @ value[:, pinned + recent])
        return torch.cat(outputs, dim=1).transpose(0, 1)[None].float().contiguous(), None
