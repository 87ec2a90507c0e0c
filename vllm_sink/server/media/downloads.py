"""Fetches media by URL without decoding it. Only the bytes identify it, since a URL's may change."""

from pathlib import Path

import pybase64
from vllm import envs
from vllm.config import ModelConfig
from vllm.connections import MediaRequestDownloadBudget
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaIO

from vllm_sink.server.media.parts import Part, field_of, source_of, with_source


class _AsDataUrl(MediaIO[str]):
    def load_bytes(self, data: bytes) -> str:
        return self.load_base64("application/octet-stream", pybase64.b64encode_as_string(data))

    def load_base64(self, media_type: str, data: str) -> str:
        return f"data:{media_type};base64,{data}"

    def load_file(self, filepath: Path) -> str:
        return self.load_bytes(filepath.read_bytes())


def is_remote(part: Part) -> bool:
    source = source_of(part)
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://", "file://"))


class Downloads:
    """Those of one request, under vLLM's rules for domains, local paths and sizes."""

    def __init__(self, model_config: ModelConfig) -> None:
        self._connector = MEDIA_CONNECTOR_REGISTRY.load(
            envs.VLLM_MEDIA_CONNECTOR,
            allowed_local_media_path=model_config.allowed_local_media_path,
            allowed_media_domains=model_config.allowed_media_domains,
            download_budget=MediaRequestDownloadBudget(),
        )

    def inline(self, part: Part) -> Part:
        timeouts = {"audio_url": envs.VLLM_AUDIO_FETCH_TIMEOUT, "video_url": envs.VLLM_VIDEO_FETCH_TIMEOUT}
        timeout = timeouts.get(field_of(part) or "", envs.VLLM_IMAGE_FETCH_TIMEOUT)
        data_url = self._connector.load_from_url(source_of(part), _AsDataUrl(), fetch_timeout=timeout)
        return with_source(part, data_url)


# It makes the connector that this one copies.
RELIES_ON = ("vllm.renderers.chat_utils.content_parser:MultiModalContentParser",)
