"""Tokenising a long text piece by piece, so that the next turn of a chat finds its pieces done."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from vllm_sink.speedups.memo import Memo
from vllm_sink.speedups.text_cuts import Cuts

# A piece ends at a marker within these lengths if it can, because such cuts also survive an edit further up.
PIECE_CHARS, LONG_PIECE_CHARS = 4096, 16384
# The tokenizer needs about 700 bytes a token while it works, and spreads a batch over its threads.
BATCH_CHARS = 2**16
# A search holds the interpreter's lock, so a long one is made in steps.
SEARCH_CHARS = 2**16

Ids = tuple[int, ...]
# Calls its first argument, which tokenises the texts in its second.
Run = Callable[[Callable[[], Any], list[str]], Any]


class PieceTokenizer:
    """Gives the ids of `tokenizer(text, ...)`, remembering at most `capacity` tokens of earlier texts."""

    def __init__(self, tokenizer: Any, cuts: Cuts, capacity: int) -> None:
        # A private copy: Transformers sets truncation on the shared one at every call.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._marker, self._any_cut = cuts.at_markers(), cuts.anywhere()
        self.cuts_between_words = cuts.between_words
        self._truncation_side = tokenizer.truncation_side
        self._opening, self._closing = self._find_special_tokens(cuts.markers[0])
        # Remembered pieces share one int object for each id, which makes a token cost 8 bytes, not 40.
        self._shared_ids = list(range(max(tokenizer.get_vocab().values()) + 1))
        self._memo: Memo[int] = Memo(capacity)

    def encode(
        self,
        text: str,
        scope: object,
        add_special_tokens: bool,
        max_length: int | None,
        truncation_side: str | None = None,
        run: Run = lambda step, _: step(),
        check_length: Callable[[int], None] = lambda _: None,
    ) -> list[int]:
        """Only texts with an equal `scope` share their pieces. Under None, none is remembered.

        What truncation to `max_length` would drop is not tokenised.
        """
        opening, closing = (self._opening, self._closing) if add_special_tokens else ((), ())
        room = None if max_length is None else max_length - len(opening) - len(closing)
        keeps_tail = room is not None and (truncation_side or self._truncation_side) == "left"
        pieces: list[Ids] = []
        num_tokens = 0
        for batch in reversed(list(self._batches(text))) if keeps_tail else self._batches(text):
            encoded = self._encode_pieces(batch, scope, run)
            pieces += reversed(encoded) if keeps_tail else encoded
            num_tokens += sum(map(len, encoded))
            if room is not None and num_tokens >= room:
                break
            check_length(num_tokens)
        ids = list(opening)
        for piece in reversed(pieces) if keeps_tail else pieces:
            ids += piece
        if room is not None and (excess := num_tokens - room) > 0:
            start = len(opening) if keeps_tail else len(ids) - excess
            del ids[start : start + excess]
        ids += closing
        return ids

    @property
    def num_special_tokens(self) -> int:
        return len(self._opening) + len(self._closing)

    def _batches(self, text: str) -> Iterator[list[str]]:
        batch: list[str] = []
        start = batch_start = 0
        while start < len(text):
            end = self._next_cut(text, start)
            batch.append(text[start:end])
            start = end
            if end - batch_start >= BATCH_CHARS or end == len(text):
                yield batch
                batch, batch_start = [], end

    def _next_cut(self, text: str, start: int) -> int:
        """Each cut depends on the text up to it alone, so a growing chat keeps its pieces."""
        if cut := self._marker.search(text, start + PIECE_CHARS, start + LONG_PIECE_CHARS):
            return cut.start()
        for position in range(start + LONG_PIECE_CHARS, len(text), SEARCH_CHARS):
            if cut := self._any_cut.search(text, position, position + SEARCH_CHARS):
                return cut.start()
        return len(text)

    def _encode_pieces(self, pieces: list[str], scope: object, run: Run) -> list[Ids]:
        keys = [(scope, hashlib.sha256(piece.encode(errors="surrogatepass")).digest()) for piece in pieces]
        found = {key: ids for key in keys if (ids := self._memo.get(key)) is not None}
        if missing := {key: piece for key, piece in zip(keys, pieces, strict=True) if key not in found}:
            texts = list(missing.values())
            for key, ids in zip(missing, run(partial(self._encode_afresh, texts), texts), strict=True):
                found[key] = ids
                if scope is not None:
                    self._memo.put(key, ids)
        return [found[key] for key in keys]

    def _encode_afresh(self, texts: list[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [tuple(map(self._shared_ids.__getitem__, encoding.ids)) for encoding in encodings]

    def _find_special_tokens(self, marker: str) -> tuple[Ids, Ids]:
        """What the post-processor puts before and after a text."""
        encoding = self._backend.encode(marker, add_special_tokens=True)
        position = encoding.sequence_ids.index(0)
        return tuple(encoding.ids[:position]), tuple(encoding.ids[position + 1 :])
