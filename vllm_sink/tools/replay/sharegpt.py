"""ShareGPT's messages as OpenAI's, with the tool calls of LLaMA-Factory's variant."""

import json
from collections import deque
from typing import Any

from vllm_sink.tools.replay.records import Malformed

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool"), "tool"),
    "system": "system",
}


def converted(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An entry that has a `role` is OpenAI's already."""
    messages: list[dict[str, Any]] = []
    call_ids: deque[str] = deque()
    for number, entry in enumerate(entries, 1):
        speaker, value = str(entry.get("from")).strip().lower(), entry.get("value")
        if "role" in entry:
            _check_role(entry["role"], number)
            messages.append(entry)
        elif "from" not in entry or "value" not in entry:
            raise Malformed(f'message {number} needs a "role", or "from" and "value"')
        elif speaker == "function_call":
            calls = _calls(value, number)
            call_ids = deque(call["id"] for call in calls)
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        elif speaker not in _ROLES:
            raise Malformed(f"message {number} is from {entry['from']!r}, and not from {', '.join(_ROLES)}")
        else:
            messages.append({"role": _ROLES[speaker], "content": value})
            if _ROLES[speaker] == "tool":
                messages[-1]["tool_call_id"] = call_ids.popleft() if call_ids else _call_id(number, 0)
    return messages


def tools_of(tools: Any) -> Any:
    """Such files keep the list as JSON text, and each function without its wrapping."""
    listed = _embedded(tools or "[]", "its tools")
    if not isinstance(listed, list):
        return listed
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "name" in tool else tool
        for tool in listed
    ] or None


def _check_role(role: Any, number: int) -> None:
    """The server takes any role, so a near miss would hide the chat's turns in silence."""
    meant = _ROLES.get(str(role).strip().lower())
    if meant not in (None, "tool", role):
        raise Malformed(f"message {number} has the role {role!r}, where the server expects {meant!r}")


def _calls(value: Any, number: int) -> list[dict[str, Any]]:
    parsed = _embedded(value, f"the function_call in message {number}")
    calls = []
    for index, call in enumerate(parsed if isinstance(parsed, list) else [parsed]):
        if not isinstance(call, dict) or "name" not in call:
            raise Malformed(f'the function_call in message {number} has no "name"')
        given = call.get("arguments", {})
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        function = {"name": call["name"], "arguments": text}
        calls.append({"id": _call_id(number, index), "type": "function", "function": function})
    return calls


def _call_id(number: int, index: int) -> str:
    """Mistral's templates want nine letters or digits."""
    return f"{number:07}{index:02}"


def _embedded(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise Malformed(f"{name} cannot be read as JSON ({error})") from None
