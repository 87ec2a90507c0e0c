"""Extend the text that the Responses API accumulates in place."""

from typing import Any

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.speedups.growing_output import call_appending


def _append_output(original: Original, self: Any, output: Any) -> None:
    call_appending(self, "_accumulated_text", original, self, output)


def _emit_delta(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    # A custom tool's deltas are decoded from the accumulated text.
    if self.state.tool_call_is_custom:
        return original(self, *args, **kwargs)
    return call_appending(self.state, "accumulated_text", original, self, *args, **kwargs)


_RESPONSES = "vllm.entrypoints.openai.responses"
PATCH = Patch(
    reason="Both targets copy the whole output for each streamed token.",
    retire_when="They keep their text in parts.",
    is_required=False,
    wraps={
        f"{_RESPONSES}.context:SimpleContext.append_output": _append_output,
        f"{_RESPONSES}.streaming_events:SimpleStreamingEventProcessor.emit_delta": _emit_delta,
    },
)
