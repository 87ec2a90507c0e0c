"""A logged chat as the server would get it, and the turns in it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pydantic import ValidationError
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError

from vllm_sink.server.media.parts import field_of, has_embeddings
from vllm_sink.server.message_parts import listed, parts_of
from vllm_sink.server.view.ruler import SYSTEM_ROLES, Message
from vllm_sink.tools.replay import sharegpt
from vllm_sink.tools.replay.records import MESSAGE_KEYS, Malformed, body_of

# Beside messages and tools, the fields that bear on what the model sees or on the answer's length.
REQUEST_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "vllm_xargs",
    "chat_template_kwargs",
    "reasoning_effort",
    "documents",
    "add_generation_prompt",
    "continue_final_message",
    "truncate_prompt_tokens",
    "truncation_side",
)
# Media that vLLM's chat route does not know by these names, but logs hold.
_OTHER_MEDIA_TYPES = ("image", "audio", "video", "file", "input_file", "document")


@dataclass(frozen=True)
class LoggedChat:
    request: ChatCompletionRequest
    turn_ends: list[int]
    """For each turn, how many of the messages were sent."""
    num_media: int
    """Parts that were left out of the messages."""


def read_chat(record: Any, last_turn_only: bool) -> LoggedChat | None:
    """None where nobody asks anything, as in the empty chats that ShareGPT has."""
    body = body_of(record)
    messages = _messages(body)
    if not (ends := list(_turn_ends(messages))):
        return None
    if body is not record or body.get("continue_final_message"):
        ends = [len(messages)]
    texts = list(map(_without_media, messages))
    num_media = sum(_is_media(part) for message in messages for part in parts_of(message))
    return LoggedChat(_request(body, texts), ends[-1:] if last_turn_only else ends, num_media)


def _messages(body: dict[str, Any]) -> list[Message]:
    key = next(key for key in MESSAGE_KEYS if key in body)
    if not isinstance(entries := body[key], list) or not all(isinstance(each, dict) for each in entries):
        raise Malformed(f'"{key}" must be a list of objects')
    messages = sharegpt.converted(entries)
    if body.get("system") and messages and messages[0]["role"] not in SYSTEM_ROLES:
        messages.insert(0, {"role": "system", "content": body["system"]})
    return messages


def _turn_ends(messages: list[Message]) -> Iterator[int]:
    """Wherever a reply follows input, or is still due. A greeting answers nothing."""
    roles = [message["role"] for message in messages]
    first = next((n for n, role in enumerate(roles) if role not in (*SYSTEM_ROLES, "assistant")), len(roles))
    for end, (last, following) in enumerate(pairwise([*roles[first:], "assistant"]), first + 1):
        if last != "assistant" and following == "assistant":
            yield end


def _without_media(message: Message) -> Message:
    """Sizing an item takes the model's processor and the item itself, which may be a download."""
    if not isinstance(parts := message.get("content"), list):
        return message
    # Some templates fail on a message with no part at all.
    kept = [part for part in parts if not _is_media(part)] or [{"type": "text", "text": ""}]
    return {**message, "content": kept}


def _is_media(part: Any) -> bool:
    is_other = isinstance(part, dict) and part.get("type") in _OTHER_MEDIA_TYPES
    return is_other or bool(field_of(part)) or has_embeddings([{"content": [part]}])


def _request(body: dict[str, Any], messages: list[Message]) -> ChatCompletionRequest:
    fields = {name: body[name] for name in REQUEST_FIELDS if body.get(name) is not None}
    if tools := sharegpt.tools_of(body.get("tools")):
        # Any other choice prints the same prompt, and would need a tool parser.
        fields |= {"tools": tools, "tool_choice": "none" if body.get("tool_choice") == "none" else "auto"}
    try:
        request = ChatCompletionRequest.model_validate({"messages": messages, **fields})
        request.messages = listed(request.messages)
    except ValidationError as error:
        raise Malformed(_first_problem(error)) from None
    except (VLLMValidationError, ValueError) as error:
        raise Malformed(str(error)) from None
    return request


def _first_problem(error: ValidationError) -> str:
    """A message fails once for each kind that it could be, so only its number tells anything."""
    problem = error.errors()[0]
    match problem["loc"]:
        case ("messages", int(index), *_):
            return f"message {index + 1} is not a valid chat message"
        case place:
            return f"{'.'.join(map(str, place)) or 'the request'}: {problem['msg']}"
