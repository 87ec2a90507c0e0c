"""Tokenising a long text piece by piece, so that the next turn of a chat finds its pieces done."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tokenizers import Tokenizer

from vllm_sink.speedups.memo import Memo
from vllm_sink.speedups.text_cuts import Cuts

# A piece ends at a marker within these lengths if it can, because such cuts also survive an edit further up.
PIECE_CHARS, LONG_PIECE_CHARS = 4096, 16384
# The tokenizer needs about 700 bytes a token while it works, and spreads a batch over its threads.
PIECES_PER_BATCH = 8

Ids = tuple[int, ...]


class PieceTokenizer:
    """Gives the ids of `tokenizer(text, ...)`, remembering at most `capacity` tokens of earlier texts."""

    def __init__(self, tokenizer: Any, cuts: Cuts, capacity: int) -> None:
        # A private copy: Transformers sets truncation on the shared one at every call.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._marker, self._any_cut = cuts.at_markers(), cuts.anywhere()
        self._keeps_tail = tokenizer.truncation_side == "left"
        self._opening, self._closing = self._find_special_tokens(cuts.markers[0])
        # Remembered pieces share one int object for each id, which makes a token cost 8 bytes, not 40.
        self._shared_ids = list(range(max(tokenizer.get_vocab().values()) + 1))
        self._memo: Memo[int] = Memo(capacity)

    def encode(self, text: str, scope: object, add_special_tokens: bool, max_length: int | None) -> list[int]:
        """Only texts with an equal `scope` share their pieces."""
        opening, closing = (self._opening, self._closing) if add_special_tokens else ((), ())
        ids = list(opening)
        pieces = self._split(text)
        while batch := list(islice(pieces, PIECES_PER_BATCH)):
            for piece_ids in self._encode_pieces(batch, scope):
                ids += piece_ids
        if max_length is not None and (excess := len(ids) + len(closing) - max_length) > 0:
            start = len(opening) if self._keeps_tail else len(ids) - excess
            del ids[start : start + excess]
        ids += closing
        return ids

    @property
    def num_special_tokens(self) -> int:
        return len(self._opening) + len(self._closing)

    def _split(self, text: str) -> Iterator[str]:
        """Each cut depends on the text up to it alone, so a growing chat keeps its pieces."""
        start = 0
        while cut := (
            self._marker.search(text, start + PIECE_CHARS, start + LONG_PIECE_CHARS)
            or self._any_cut.search(text, start + LONG_PIECE_CHARS)
        ):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def _encode_pieces(self, pieces: list[str], scope: object) -> list[Ids]:
        keys = [(scope, hashlib.sha256(piece.encode(errors="surrogatepass")).digest()) for piece in pieces]
        found = {key: ids for key in keys if (ids := self._memo.get(key)) is not None}
        if missing := {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in found}:
            encodings = self._backend.encode_batch_fast(list(missing.values()), add_special_tokens=False)
            for key, encoding in zip(missing, encodings, strict=True):
                found[key] = tuple(map(self._shared_ids.__getitem__, encoding.ids))
                self._memo.put(key, found[key])
        return [found[key] for key in keys]

    def _find_special_tokens(self, marker: str) -> tuple[Ids, Ids]:
        """What the post-processor puts before and after a text."""
        encoding = self._backend.encode(marker, add_special_tokens=True)
        position = encoding.sequence_ids.index(0)
        return tuple(encoding.ids[:position]), tuple(encoding.ids[position + 1 :])
