"""Extend the text that the Responses API accumulates in place.

Target: `SimpleContext.append_output` and `SimpleStreamingEventProcessor.emit_delta`.
Reason: each copies the whole output for each streamed token. Outputs are unchanged.
Retire when: they keep their text in parts.
"""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.openai.responses.context import SimpleContext
from vllm.entrypoints.openai.responses.streaming_events import SimpleStreamingEventProcessor

from vllm_sink.frontend.growing_output import call_appending
from vllm_sink.patches import wrap


def install() -> None:
    wrap(SimpleContext, "append_output", _append_output)
    wrap(SimpleStreamingEventProcessor, "emit_delta", _emit_delta)


def _append_output(original: Callable[..., None], self: Any, output: Any) -> None:
    call_appending(self, "_accumulated_text", original, self, output)


def _emit_delta(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    # A custom tool's deltas are decoded from the accumulated text.
    if self.state.tool_call_is_custom:
        return original(self, *args, **kwargs)
    return call_appending(self.state, "accumulated_text", original, self, *args, **kwargs)
