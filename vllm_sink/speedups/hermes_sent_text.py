"""Show the Hermes tool parser only the text that it has not yet sent."""

from typing import Any

from vllm_sink.compat.patch import Original, Patch


def _extract(
    original: Original, self: Any, previous_text: str, current_text: str, *args: Any, **kwargs: Any
) -> Any:
    sent, self._sent_content_idx = self._sent_content_idx, 0
    try:
        return original(self, previous_text[sent:], current_text[sent:], *args, **kwargs)
    finally:
        self._sent_content_idx += sent


PATCH = Patch(
    reason="It searches the whole output for a tool call after each token, though what it has sent holds "
    "none.",
    retire_when="The parser moves to vLLM's parser engine.",
    is_required=False,
    wraps={
        "vllm.tool_parsers.hermes_tool_parser:Hermes2ProToolParser.extract_tool_calls_streaming": _extract
    },
)
