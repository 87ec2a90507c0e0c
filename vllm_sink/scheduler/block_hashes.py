"""Block hashes that tell pins apart."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm.multimodal.utils import get_mm_features_in_window
from vllm.v1.request import Request

from vllm_sink.policy import SinkPolicy

_NEVER = 2**62


def item_across(request: Request, edge: int) -> range | None:
    """The image, video or audio that has tokens both before this index and from it on."""
    first, end = get_mm_features_in_window(request.mm_features, edge, edge)
    if first == end:
        return None
    place = request.mm_features[first].mm_position
    return range(place.offset, place.offset + place.length)


class PinnedHashes(list[bytes]):
    """A request's block hashes, which read as marked with its pin from the first block the pin can affect.

    Requests with different pins thus share an identical head and nothing after it. Marking on reading costs
    nothing for the blocks of a long prompt that are never looked up.
    """

    __slots__ = ("_first_marked", "_hash_new_blocks", "_mark", "_tokens_per_hash", "pinned_tokens")

    @classmethod
    def attach(cls, request: Request, pinned_tokens: int, policy: SinkPolicy, tokens_per_hash: int) -> None:
        hashes = cls(request.block_hashes)
        hashes.pinned_tokens = pinned_tokens
        hashes._mark = pinned_tokens.to_bytes(4)
        first_dependent = policy.first_pin_dependent_token(pinned_tokens)
        if item := item_across(request, first_dependent):
            # Its first tokens may see its last.
            first_dependent = item.start
        hashes._first_marked = first_dependent // tokens_per_hash
        hashes._tokens_per_hash = tokens_per_hash
        hashes._hash_new_blocks = request._block_hasher
        request.block_hashes = hashes
        if request._block_hasher is not None:
            request._block_hasher = hashes._continue_chain

    pinned_tokens: int
    _mark: bytes
    _first_marked: int
    _tokens_per_hash: int
    _hash_new_blocks: Callable[[Request], list[bytes]]

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return _Slice(self, position)
        unmarked = list.__getitem__(self, position)
        return self._mark + unmarked if position >= self._first_marked else unmarked

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))

    def unmarked(self, index: int) -> bytes:
        return list.__getitem__(self, index)

    def unmarked_from_last(self) -> Iterator[bytes]:
        return list.__reversed__(self)

    def _continue_chain(self, request: Request) -> list[bytes]:
        """Chain from the unmarked hash, so that a reply hashes as it will in the next turn's prompt."""
        if len(request._all_token_ids) // self._tokens_per_hash <= len(self):
            return []
        first_marked, self._first_marked = self._first_marked, _NEVER
        try:
            return self._hash_new_blocks(request)
        finally:
            self._first_marked = first_marked


class _Slice(Sequence[bytes]):
    """vLLM slices off all remaining hashes to read a few; a copy would grow with the prompt."""

    def __init__(self, hashes: PinnedHashes, positions: range) -> None:
        self._hashes = hashes
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        position = self._positions[index]
        return _Slice(self._hashes, position) if isinstance(position, range) else self._hashes[position]


# They read and extend a request's hashes.
RELIES_ON = (
    "vllm.v1.request:Request.update_block_hashes",
    "vllm.v1.core.kv_cache_utils:get_request_block_hasher",
)
