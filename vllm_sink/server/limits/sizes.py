"""How large each part of a request may be. docs/limits.md gives the reasons."""

from dataclasses import dataclass
from typing import Any, Self

from vllm import envs

from vllm_sink.policy import MIN_DEFAULT_STREAM_LIMIT, SinkPolicy

MIB = 2**20

# Of a text that the tokenizer splits into words: real writing has a gap between two of them far sooner.
MAX_UNBROKEN_BYTES = 4 * MIB
MAX_SEQUENCES = 2**16
MAX_TOOLS = 2**14
MAX_LOGPROBS = 2**20
MAX_PHRASE_CHARS = 2**16
MAX_MESSAGE_ITEMS = 999
# However small its images, a chat is cut before it has more.
MAX_UNCUT_ITEMS = 2**12
MIN_MEDIA_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Sizes:
    """The limits that grow with the stream limit. None falls below its value at the default one."""

    body_bytes: int
    containers: int
    """JSON objects in a body, and as many arrays."""
    input_items: int
    """Of the Responses route, on which vLLM takes twenty times as long over an item as over a message."""
    strings: int
    values: int
    whole_text_bytes: int
    """Of a text that cannot be tokenised in pieces."""
    uncut_tokens: int
    """Of a prompt that is still to be truncated."""
    total_tokens: int
    """Of all of a request's sequences together."""
    media_cache_bytes: int
    """Of vLLM's processor cache."""

    @classmethod
    def of(cls, policy: SinkPolicy, model_config: Any) -> Self:
        tokens = max(policy.stream_limit, MIN_DEFAULT_STREAM_LIMIT)
        # Base64 makes media a third larger.
        inline_bytes = (
            2 * envs.VLLM_MAX_MEDIA_REQUEST_DOWNLOAD_SIZE_MB * MIB if takes_media(model_config) else 0
        )
        media = model_config.multimodal_config
        containers = max(2**18, tokens // 16)
        return cls(
            body_bytes=max(64 * MIB, 16 * tokens) + inline_bytes,
            containers=containers,
            input_items=containers // 4,
            strings=8 * containers,
            values=max(2**23, 2 * tokens),
            whole_text_bytes=8 * tokens,
            uncut_tokens=2 * tokens,
            total_tokens=max(2**25, 8 * tokens),
            media_cache_bytes=int(media.mm_processor_cache_gb * 2**30) if media else 0,
        )

    @property
    def media_bytes(self) -> int:
        """Of the tensors of one chat's images, video and audio."""
        return max(self.media_cache_bytes, MIN_MEDIA_BYTES)


def takes_media(model_config: Any) -> bool:
    return model_config.is_multimodal_model or model_config.enable_prompt_embeds


def utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
