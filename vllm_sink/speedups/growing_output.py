"""Stand-ins for the places where vLLM copies a request's whole output to add one token to it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from vllm.parser.abstract_parser import DelegatingParser, StreamState
from vllm.parser.engine.adapters import ParserEngineReasoningAdapter
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser
from vllm.utils.gc_utils import gc_untrack


def append_in_place(owner: object, name: str, text: str) -> None:
    """`owner.name += text`. CPython extends a string without a copy only if one local variable holds it."""
    whole = getattr(owner, name)
    setattr(owner, name, "")
    whole += text
    setattr(owner, name, whole)


def call_appending(owner: object, name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a `call` that appends to the string `owner.name` but does not read it."""
    whole = getattr(owner, name)
    setattr(owner, name, "")
    try:
        return call(*args, **kwargs)
    finally:
        whole += getattr(owner, name)
        setattr(owner, name, whole)


class UnreadText:
    """A transcript that nobody will read."""

    def __iadd__(self, text: str) -> Self:
        return self


class TokenHistory(list[int]):
    """An append-only list that searches each of its items only once for a given token."""

    def __init__(self, tokens: Sequence[int]) -> None:
        super().__init__(tokens)
        self._absent_before: dict[object, int] = {}
        self._present: set[object] = set()
        gc_untrack(self)

    def __contains__(self, token: object) -> bool:
        if token not in self._present:
            if token not in self[self._absent_before.get(token, 0) :]:
                self._absent_before[token] = len(self)
                return False
            self._present.add(token)
        return True


class GrowingStreamState(StreamState):
    """Hands parsers the output before and after each delta, as vLLM does, without copying either.

    It keeps two texts and two token lists. One of each is a delta behind; it catches up, takes the new delta
    and becomes the current one.
    """

    previous_token_ids: list[int]
    _text_ahead: str | None = None
    _text_behind = _text_lag = ""
    _ids_ahead: list[int] | None = None
    _ids_behind: list[int]

    def advance(self, delta_text: str, delta_token_ids: list[int]) -> tuple[str, list[int]]:
        return self._advance_text(delta_text), self._advance_ids(delta_token_ids)

    def _advance_text(self, delta: str) -> str:
        # The parser replaces its history when reasoning ends.
        if self.previous_text is not self._text_ahead:
            self._text_behind, self._text_lag = self.previous_text, ""
        append_in_place(self, "_text_behind", self._text_lag + delta)
        self._text_ahead, self._text_behind, self._text_lag = self._text_behind, self.previous_text, delta
        return self._text_ahead

    def _advance_ids(self, delta: list[int]) -> list[int]:
        if self.previous_token_ids is not self._ids_ahead:
            self._ids_behind = TokenHistory(self.previous_token_ids)
            self.previous_token_ids = TokenHistory(self.previous_token_ids)
        current = self._ids_behind
        current += self.previous_token_ids[len(current) :]
        current += delta
        self._ids_ahead, self._ids_behind = current, self.previous_token_ids
        return current


def count_reasoning_incrementally(parser: Any, token_ids: list[int]) -> None:
    """Make `parser` drop from `token_ids`, the stream's record, whatever it need not count again."""
    reasoning = parser.reasoning_parser
    if type(parser).count_reasoning_tokens is not DelegatingParser.count_reasoning_tokens or not reasoning:
        return
    count, method, counted = reasoning.count_reasoning_tokens, type(reasoning).count_reasoning_tokens, 0

    def count_from_engine(ids: Sequence[int]) -> int:
        # Once it has streamed, the parser engine keeps its own count.
        if reasoning._streaming_count_valid:
            token_ids.clear()
        return count(ids)

    def count_between_markers(ids: Sequence[int]) -> int:
        nonlocal counted
        counted += count(ids)
        token_ids[:] = [token for token in ids if token in (reasoning.start_token_id, reasoning.end_token_id)]
        return counted

    if method is ParserEngineReasoningAdapter.count_reasoning_tokens:
        parser.count_reasoning_tokens = count_from_engine
    elif method is BaseThinkingReasoningParser.count_reasoning_tokens:
        parser.count_reasoning_tokens = count_between_markers


RELIES_ON = (
    "vllm.parser.abstract_parser:DelegatingParser.parse_delta",
    "vllm.parser.abstract_parser:DelegatingParser.count_reasoning_tokens",
    "vllm.parser.engine.adapters:ParserEngineReasoningAdapter.count_reasoning_tokens",
    "vllm.reasoning.basic_parsers:BaseThinkingReasoningParser.count_reasoning_tokens",
)
