"""Extend the history that streaming parsers see in place."""

from dataclasses import fields
from typing import Any

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.speedups.growing_output import GrowingStreamState


def _init(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    state = self._stream_state
    # vLLM's own parsers keep no token list between calls. A plugin's might, and would see it grow.
    parsers = [parser for parser in (self.reasoning_parser, self.tool_parser) if parser is not None]
    if not state.engine_based and all(type(parser).__module__.startswith("vllm.") for parser in parsers):
        self._stream_state = GrowingStreamState(**{f.name: getattr(state, f.name) for f in fields(state)})


PATCH = Patch(
    reason="For parsers outside vLLM's parser engine, StreamState.advance copies the output's text and "
    "token ids for each token.",
    retire_when="Every parser runs on the parser engine.",
    is_required=False,
    wraps={"vllm.parser.abstract_parser:Parser.__init__": _init},
)
