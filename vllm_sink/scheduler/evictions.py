"""Counts the tokens that leave the view: once for a chat, although each of its turns is a new request.

Freed blocks would not tell. A turn resumes from the prefix cache with its history evicted already, and a
short one ends before it frees anything.
"""

from collections import OrderedDict
from dataclasses import dataclass

from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request

from vllm_sink.policy import SinkPolicy
from vllm_sink.scheduler.stats import SinkStats

REMEMBERED_CHATS = 2**16
# A template may end a prompt with tokens that the next turn lacks, such as an empty reasoning block.
REWRITTEN_TOKENS = 32


@dataclass(slots=True)
class _Chat:
    """Shared by a chat's turns, by the choices of one turn and by its regenerated replies."""

    num_counted: int


@dataclass(slots=True)
class _Turn:
    chat: _Chat
    num_shared: int
    """The prompt's tokens after the pin. Those that follow them belong to this request alone."""
    num_counted: int = 0


class EvictionCounter:
    def __init__(self, policy: SinkPolicy, tokens_per_hash: int, block_sizes: list[int]) -> None:
        self._policy = policy
        self._tokens_per_hash = tokens_per_hash
        self._block_sizes = block_sizes
        self._turns: dict[Request, _Turn] = {}
        self._chats: OrderedDict[bytes, _Chat] = OrderedDict()
        """By the hash of a block near the end of their latest prompt."""

    def admit(self, request: Request) -> None:
        """Call it while the request's computed tokens are those of its prefix hit."""
        if request not in self._turns:
            num_shared = max(request.num_prompt_tokens - request.block_hashes.pinned_tokens, 0)
            chat = self._take_chat(request)
            # An earlier reply may have lost tokens of its own that this prompt does not bring back.
            chat.num_counted = min(chat.num_counted, num_shared)
            self._turns[request] = _Turn(chat, num_shared)
            self._remember_chat(request, chat)

    def count(self, request: Request, stats: SinkStats) -> None:
        """Add what the request has evicted since the last call."""
        if (turn := self._turns.get(request)) is None:
            return
        pin = request.block_hashes.pinned_tokens
        # The last sampled token is part of the stream, and is not computed yet.
        end = self._policy.evicted_tokens(min(request.num_computed_tokens + 1, request.num_tokens), pin)
        start = max(turn.num_counted, min(turn.chat.num_counted, turn.num_shared))
        if end > start:
            stats.evicted_tokens += end - start
            stats.evicted_blocks += self._whole_blocks(pin, end) - self._whole_blocks(pin, start)
            turn.num_counted = end
            turn.chat.num_counted = max(turn.chat.num_counted, end)
        if request.is_finished():
            del self._turns[request]

    def _take_chat(self, request: Request) -> _Chat:
        hashes = request.block_hashes
        if key := next(filter(self._chats.__contains__, hashes.unmarked_from_last()), None):
            return self._chats.pop(key)
        # As after an edit of an earlier message. Whoever computed the cached prefix has counted it.
        return _Chat(self._policy.evicted_tokens(request.num_computed_tokens, hashes.pinned_tokens))

    def _remember_chat(self, request: Request, chat: _Chat) -> None:
        hashes = request.block_hashes
        num_blocks = min((request.num_prompt_tokens - REWRITTEN_TOKENS) // self._tokens_per_hash, len(hashes))
        # A block inside the pin does not tell chats apart: many have the same system prompt.
        if num_blocks * self._tokens_per_hash > hashes.pinned_tokens:
            self._chats[hashes.unmarked(num_blocks - 1)] = chat
            if len(self._chats) > REMEMBERED_CHATS:
                self._chats.popitem(last=False)

    def _whole_blocks(self, pin: int, num_evicted: int) -> int:
        return sum(max((pin + num_evicted) // size - cdiv(pin, size), 0) for size in self._block_sizes)
