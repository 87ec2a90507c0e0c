"""Tiny random-weight models that see or hear, with their real processors, and media to feed them."""

import atexit
import base64
import functools
import io
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import transformers
from models.families import GEMMA3, GQA, QWEN3_5, SERVED, make_model, rope
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from support.tiny import byte_tokenizer

FIRST_UNUSED = 259
SAMPLING_RATE = 16000
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_IDS = dict(
    zip(
        ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"),
        range(FIRST_UNUSED, FIRST_UNUSED + 4),
        strict=True,
    )
)
QWEN_MARKS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN_TOWER["initializer_range"] = 0.15
LLAMA = {**GQA, **rope(), "model_type": "llama"}


@dataclass(frozen=True)
class Family:
    model_type: str
    config: dict
    tokens: list[str]
    """They get the ids from `FIRST_UNUSED` on."""
    marks: dict[str, str]
    """What a prompt has in the place of each kind of item."""
    processor: Callable
    named_tokens: dict | None = None


def _qwen_processor(name, video_name, patch):
    def build(tokenizer):
        size = {"shortest_edge": (2 * patch) ** 2, "longest_edge": (10 * patch) ** 2}
        # Qwen3's limit is for all frames together.
        frames = {**size, "longest_edge": size["longest_edge"] * (4 if patch == 16 else 1)}
        # vLLM normalises frames as it does images.
        shared = {"patch_size": patch, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        return getattr(transformers, name)(
            image_processor=transformers.Qwen2VLImageProcessor(size=size, **shared),
            video_processor=getattr(transformers, video_name)(size=frames, **shared),
            tokenizer=tokenizer,
        )

    return build


def _qwen3(model_type, text, **vision):
    config = {"text_config": text, "vision_config": {**QWEN_TOWER, **vision}, **QWEN_IDS}
    processor = _qwen_processor("Qwen3VLProcessor", "Qwen3VLVideoProcessor", 16)
    return Family(model_type, config, QWEN_TOKENS, QWEN_MARKS, processor)


def _square(side):
    return {"height": side, "width": side}


FAMILIES = {
    "llava": Family(
        "llava",
        {
            "text_config": LLAMA,
            "vision_config": {**TOWER, "model_type": "clip_vision_model", "image_size": 40, "patch_size": 8},
            "image_token_index": FIRST_UNUSED,
            "vision_feature_layer": -1,
        },
        ["<image>"],
        {"image": "<image>"},
        lambda tokenizer: transformers.LlavaProcessor(
            transformers.CLIPImageProcessor(size={"shortest_edge": 40}, crop_size=_square(40)),
            tokenizer,
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        ),
    ),
    "smolvlm": Family(
        "idefics3",
        {
            "text_config": LLAMA,
            "vision_config": {**TOWER, "image_size": 64, "patch_size": 8},
            "image_token_id": FIRST_UNUSED,
            "scale_factor": 2,
            "pad_token_id": 0,
        },
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        {"image": "<image>"},
        lambda tokenizer: transformers.Idefics3Processor(
            transformers.Idefics3ImageProcessor(
                size={"longest_edge": 64}, max_image_size={"longest_edge": 64}, do_image_splitting=False
            ),
            tokenizer,
            image_seq_len=16,
        ),
    ),
    "internvl": Family(
        "internvl",
        {
            "text_config": {**GQA, **rope(), "model_type": "qwen2"},
            "vision_config": {**TOWER, "image_size": [64, 64], "patch_size": [8, 8]},
            "image_token_id": FIRST_UNUSED,
            "image_seq_length": 16,
        },
        ["<IMG_CONTEXT>", "<img>", "</img>", "<video>"],
        {"image": "<IMG_CONTEXT>"},
        lambda tokenizer: transformers.InternVLProcessor(
            transformers.GotOcr2ImageProcessor(size=_square(64), max_patches=1),
            tokenizer,
            transformers.InternVLVideoProcessor(size=_square(64)),
            image_seq_length=16,
        ),
        {
            "context_image_token": "<IMG_CONTEXT>",
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "video_token": "<video>",
        },
    ),
    "qwen2-audio": Family(
        "qwen2_audio",
        {
            "text_config": {**GQA, **rope(), "model_type": "qwen2"},
            "audio_config": {
                "d_model": 32,
                "encoder_ffn_dim": 32,
                "encoder_layers": 1,
                "encoder_attention_heads": 2,
            },
            "audio_token_index": FIRST_UNUSED,
        },
        ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"],
        {"audio": "<|audio_bos|><|AUDIO|><|audio_eos|>"},
        lambda tokenizer: transformers.Qwen2AudioProcessor(
            transformers.WhisperFeatureExtractor(feature_size=128), tokenizer
        ),
    ),
    "qwen2.5-vl": Family(
        "qwen2_5_vl",
        {
            "text_config": {**GQA, **rope(mrope_section=[2, 3, 3])},
            "vision_config": {**QWEN_TOWER, "fullatt_block_indexes": [0], "tokens_per_second": 2},
            **QWEN_IDS,
        },
        QWEN_TOKENS,
        QWEN_MARKS,
        _qwen_processor("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor", 14),
    ),
    "qwen3-vl": _qwen3("qwen3_vl", SERVED["qwen3-vl"][1]["text_config"], deepstack_visual_indexes=[0]),
    "qwen3.5": _qwen3("qwen3_5", QWEN3_5),
    "gemma3": Family(
        "gemma3",
        {
            # An image must fit the local window, or vLLM gives it no mask.
            "text_config": {**GEMMA3, "sliding_window": 20},
            "vision_config": {**TOWER, "image_size": 64, "patch_size": 8},
            "mm_tokens_per_image": 16,
            **dict(
                zip(("boi_token_index", "eoi_token_index", "image_token_index"), range(259, 262), strict=True)
            ),
        },
        ["<start_of_image>", "<end_of_image>", "<image_soft_token>", "\n", "\n\n", "\n\n\n", "\n\n\n\n"],
        {"image": "<start_of_image>"},
        lambda tokenizer: transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessor(size=_square(64)), tokenizer, image_seq_length=16
        ),
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    ),
    "gemma4": Family(
        "gemma4",
        {
            "text_config": {**SERVED["gemma4"][1], "use_bidirectional_attention": "vision"},
            "vision_config": {**TOWER, "num_key_value_heads": 2, "head_dim": 16, "default_output_length": 70},
            "audio_config": None,
            **dict(
                zip(
                    ("boi_token_id", "eoi_token_id", "image_token_id", "video_token_id"),
                    range(259, 263),
                    strict=True,
                )
            ),
            "audio_token_id": 263,
        },
        ["<|image>", "<image|>", "<|image|>", "<|video|>", "<|audio|>", "<|audio>", "<audio|>"],
        {"image": "<|image|>"},
        lambda tokenizer: transformers.Gemma4Processor(
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            image_processor=transformers.Gemma4ImageProcessor(max_soft_tokens=70),
            video_processor=transformers.Gemma4VideoProcessor(),
            tokenizer=tokenizer,
        ),
        {
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "image_token": "<|image|>",
            "audio_token": "<|audio|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
    ),
}


def _template(marks):
    items = "".join(f"{{% elif part.type == '{kind}' %}}{mark}" for kind, mark in marks.items())
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'text' %}}{{{{ part.text }}}}{items}{{% endif %}}{{% endfor %}}{{% endif %}}"
        "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(family):
    spelling = byte_tokenizer().backend_tokenizer.to_str()
    for token_id, token in enumerate(family.tokens, FIRST_UNUSED):
        spelling = spelling.replace(f'"<unused{token_id}>"', json.dumps(token))
    backend = Tokenizer.from_str(spelling)
    backend.add_special_tokens(family.tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=_template(family.marks),
        extra_special_tokens=family.named_tokens or {},
    )


@functools.cache
def media_model(name, widen=None, **text_config):
    """The folder of a float32 model. `widen` changes its config, as `with_heads_of_32` does."""
    family, folder = FAMILIES[name], tempfile.mkdtemp(prefix=f"tiny-{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    config = {**family.config, "text_config": {**family.config["text_config"], **text_config}}
    model = make_model(family.model_type, widen(config) if widen else config)
    # Some projectors start at zero, and every image would look the same.
    for parameter in model.parameters():
        if not parameter.any():
            parameter.data.normal_(std=0.15)
    model.save_pretrained(folder)
    if name in ("llava", "gemma3"):
        # vLLM expects the names of the published weights.
        weights = load_file(path := f"{folder}/model.safetensors")
        save_file(
            {
                re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", key): value
                for key, value in weights.items()
            },
            path,
        )
    save_processor(name, folder)
    return folder


def save_processor(name, folder):
    family = FAMILIES[name]
    processor = family.processor(_tokenizer(family))
    processor.chat_template = _template(family.marks)
    processor.save_pretrained(folder)


def image(seed, height=128, width=160):
    """Coarse noise, so that images still differ once they are shrunk."""
    tiles = np.random.default_rng(seed).integers(0, 256, (8, 10, 3), dtype=np.uint8)
    return Image.fromarray(tiles).resize((width, height), Image.Resampling.NEAREST)


def video(seed, num_frames=4):
    frames = np.stack([image((seed, number), 64, 96) for number in range(num_frames)])
    timing = {"fps": 2.0, "duration": num_frames / 2, "total_num_frames": num_frames}
    return frames, {**timing, "frames_indices": list(range(num_frames)), "video_backend": "opencv"}


def sound(seed, seconds=0.8):
    return np.random.default_rng(seed).normal(0, 0.1, int(seconds * SAMPLING_RATE)).astype(np.float32)


def data_url(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
