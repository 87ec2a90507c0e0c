"""Read and edit the content and the tool calls of a message in OpenAI's chat format."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from vllm_sink.server.view.ruler import Message, Messages


def texts_of(message: Message) -> list[str]:
    return [text for text in map(text_of, parts_of(message)) if text is not None]


def calls_of(message: Message) -> list[str]:
    functions = (call.get("function") or {} for call in message.get("tool_calls") or ())
    return [f"{function.get('name')}({_as_json(function.get('arguments'))})" for function in functions]


def listed(messages: Messages) -> list[Message]:
    """Pydantic leaves some lists as iterators, which rendering a message once would use up."""
    for message in messages:
        for field in ("content", "tool_calls"):
            if isinstance(message.get(field), Iterator):
                message[field] = list(message[field])
    return list(messages)


def copied(message: Message) -> Message:
    """vLLM parses a call's arguments in place."""
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    return {**message, "tool_calls": [with_function(call) for call in calls]}


def with_function(call: Any, **fields: str) -> Any:
    """A malformed call is left for the real rendering to refuse."""
    is_valid = isinstance(call, dict) and isinstance(call.get("function"), dict)
    return {**call, "function": {**call["function"], **fields}} if is_valid else call


def _as_json(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def parts_of(message: Message) -> list[Any]:
    content = message.get("content") or ""
    return list(content) if isinstance(content, list | tuple) else [content]


def with_parts(message: Message, parts: list[Any]) -> Message:
    is_list = bool(message.get("content")) and isinstance(message["content"], list | tuple)
    return {**message, "content": parts if is_list else parts[0]}


def text_of(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else None


def edited(part: Any, edit: Callable[[str], str]) -> Any:
    if (text := text_of(part)) is None:
        return part
    return {**part, "text": edit(text)} if isinstance(part, dict) else edit(text)
