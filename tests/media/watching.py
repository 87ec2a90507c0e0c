"""A server that sees, and chats to show it."""

import base64
import functools
import io
from contextlib import contextmanager

from PIL import Image
from server.chatting import LETTERS, TOKENIZER, assistant, result_of, traced_chat, user
from support.exactness import TOLERANCE
from support.media_models import data_url, image, media_model
from support.server import serve
from transformers import AutoProcessor

from media.streams import Stream, error

WINDOW, CEILING = 96, 200
# With the two tokens that the template puts around it.
IMAGE_TOKENS = 22
SYSTEM = {"role": "system", "content": "You watch a screen."}


def model():
    return media_model("qwen3-vl", max_position_embeddings=512)


def _log_each_item():
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration as Model
    from vllm.multimodal.media import ImageMediaIO

    decode, encode = ImageMediaIO.load_bytes, Model.embed_multimodal

    def load_bytes(*args):
        print("DECODED", flush=True)
        return decode(*args)

    def embed_multimodal(*args, **kwargs):
        print("ENCODED\n" * len(outputs := encode(*args, **kwargs)), flush=True)
        return outputs

    ImageMediaIO.load_bytes, Model.embed_multimodal = load_bytes, embed_multimodal


@contextmanager
def serve_watcher(*flags):
    policy = ["--kv-policy", "sink", "--kv-window", WINDOW, "--kv-max-sink-tokens", CEILING]
    extras = ["--enable-prompt-tokens-details", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    extras += ["--trust-request-mm-kwargs"]
    # vLLM alone would decode a dozen of these images for one request.
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_MAX_MEDIA_REQUEST_DECODE_BYTES": str(2**20)}
    with serve(model(), *policy, *extras, *flags, env=env, setup=_log_each_item) as server:
        yield server


@contextmanager
def counting(server):
    """Once the block has ended, the images that were decoded and encoded in it."""
    start, counts = len(server.log), []
    yield counts
    counts += [server.log[start:].count(word) for word in ("DECODED", "ENCODED")]


def forget_all(server):
    for cache in ("prefix", "mm", "encoder"):
        server.http.post(f"/reset_{cache}_cache").raise_for_status()


@functools.cache
def picture_url(seed, *size):
    return data_url(image(seed, *size))


def picture(seed, *size):
    return {"type": "image_url", "image_url": {"url": picture_url(seed, *size)}}


def text(words):
    return {"type": "text", "text": words}


def frames(count, first_seed=0):
    """A chat that ends with the last of its frames."""
    turns = [[user([picture(first_seed + n), text(f"At {n}?")]), assistant("Fine.")] for n in range(count)]
    return [SYSTEM, *(message for turn in turns for message in turn)][:-1]


def as_items(messages):
    def converted(part):
        if part["type"] == "text":
            return {"type": "input_text", "text": part["text"]}
        return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}

    return [
        {**message, "content": list(map(converted, content))}
        if isinstance(content := message["content"], list)
        else message
        for message in messages
    ]


def chat(server, messages, **fields):
    return traced_chat(server, messages, **{"max_tokens": 3, "allowed_token_ids": LETTERS, **fields})


def assert_exact(body, messages):
    """`messages` are those that the model got."""
    parts = [
        part for message in messages if isinstance(message["content"], list) for part in message["content"]
    ]
    files = [part["image_url"]["url"].partition(",")[2] for part in parts if part["type"] == "image_url"]
    images = [Image.open(io.BytesIO(base64.b64decode(file))) for file in files]
    prompt = AutoProcessor.from_pretrained(model()).apply_chat_template(messages, add_generation_prompt=True)
    pin = body["usage"]["kv_pinned_tokens"]
    assert error(model(), Stream(prompt, {"image": images}), result_of(body), pin, WINDOW) < TOLERANCE


def logprobs_of(body):
    return result_of(body).output_logprobs


def pinned_text(body):
    """With each token of an image as a star."""
    ids = body["prompt_token_ids"][: body["usage"]["kv_pinned_tokens"]]
    return "".join("*" if token > 258 else TOKENIZER.decode(token) for token in ids)
