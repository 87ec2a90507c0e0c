"""Show the Hermes tool parser only the text that it has not yet sent.

Target: `Hermes2ProToolParser.extract_tool_calls_streaming`.
Reason: it searches the whole output for a tool call after each token, though what it has sent holds none.
Outputs are unchanged.
Retire when: the parser moves to vLLM's parser engine.
"""

from collections.abc import Callable
from typing import Any

from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser

from vllm_sink.patches import wrap


def install() -> None:
    wrap(Hermes2ProToolParser, "extract_tool_calls_streaming", _extract)


def _extract(
    original: Callable[..., Any], self: Any, previous_text: str, current_text: str, *args: Any, **kwargs: Any
) -> Any:
    sent, self._sent_content_idx = self._sent_content_idx, 0
    try:
        return original(self, previous_text[sent:], current_text[sent:], *args, **kwargs)
    finally:
        self._sent_content_idx += sent
