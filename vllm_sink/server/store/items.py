"""The items of the Responses API: as they are stored, rendered and listed."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, _default_input_image_details

from vllm_sink.server.media.parts import STORED, field_of, stored_digest
from vllm_sink.server.places import is_assistants

Item = dict[str, Any]

# These add to a request's tools wherever they stand in its input. The first is no message.
ADDITIONAL_TOOLS, TOOL_SEARCH_OUTPUT = TOOL_TYPES = ("additional_tools", "tool_search_output")
# The fields in which a message and a tool's result list their content parts.
PART_LISTS = ("content", "output")
FORGED_MEDIA = f"The URL of a media item cannot start with {STORED}"


def names_stored_media(items: Sequence[Item]) -> bool:
    """Only the store may write such a part. A client would name data that it need not have."""
    lists = (item.get(name) for item in items if isinstance(item, dict) for name in PART_LISTS)
    return any(
        field_of(part) and stored_digest(part) is not None
        for parts in lists
        if isinstance(parts, list)
        for part in parts
    )


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def encode(value: Any) -> bytes:
    """Not as text, which PostgreSQL refuses with some characters that JSON allows."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")


def sent_items(sent: str | list[Item]) -> list[Item]:
    return [{"role": "user", "content": sent}] if isinstance(sent, str) else sent


def output_item(item: Any) -> Item:
    """Logprobs stay in the stored response. Each later turn would load them for nothing."""
    exclude = {"content": {"__all__": {"logprobs"}}}
    return item.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=exclude)


def as_input(items: Sequence[Item]) -> list[Any]:
    """As in a parsed request. They were validated when they came, and that is the slow part of parsing."""
    parsed = ResponsesRequest.input_item_parsing({"input": list(items)})["input"]
    return list(map(_default_input_image_details, parsed))


def reply_starts(items: Sequence[Item]) -> list[int]:
    speakers = list(map(is_assistants, items))
    return [index for index in range(1, len(items)) if speakers[index] and not speakers[index - 1]]


def as_listed(item_id: str, item: Item) -> Item:
    """The API lists a message in its full form, however it was sent."""
    listed = {"type": "message", "status": "completed", **item, "id": item_id}
    if listed["type"] == "message" and isinstance(text := item.get("content"), str):
        is_output = item.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        listed["content"] = [{**part, "text": text}]
    return listed


RELIES_ON = (
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest.input_item_parsing",
    "vllm.entrypoints.openai.responses.protocol:_default_input_image_details",
)
