"""Extend the history that streaming parsers see in place.

Target: `Parser.__init__`.
Reason: for parsers outside vLLM's parser engine, `StreamState.advance` copies the output's text and token ids
for each token. Outputs are unchanged.
Retire when: every parser runs on the parser engine.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from vllm.parser.abstract_parser import Parser

from vllm_sink.frontend.growing_output import GrowingStreamState
from vllm_sink.patches import wrap


def install() -> None:
    wrap(Parser, "__init__", _init)


def _init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    state = self._stream_state
    # vLLM's own parsers keep no token list between calls. A plugin's might, and would see it grow.
    parsers = [parser for parser in (self.reasoning_parser, self.tool_parser) if parser is not None]
    if not state.engine_based and all(type(parser).__module__.startswith("vllm.") for parser in parsers):
        self._stream_state = GrowingStreamState(**{f.name: getattr(state, f.name) for f in fields(state)})
