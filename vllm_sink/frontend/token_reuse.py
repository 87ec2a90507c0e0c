"""Tokenising a long text piece by piece, so that the next turn of a chat finds its pieces done.

A Hugging Face fast tokenizer first splits its input at added tokens, such as a chat template's role markers,
and treats the stretches between them independently. Pieces that start at such a marker therefore give exactly
the ids of the whole text. `find_markers` holds the conditions under which that is so.
"""

import hashlib
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from vllm_sink.memo import Memo

PIECE_CHARS = 4096
# The tokenizer needs about 700 bytes a token while it works, and spreads a batch over its threads.
PIECES_PER_BATCH = 8
# Each marker is one more branch to try at every "<" of the text.
MAX_MARKERS = 32
_ENCODING_HOOKS = ("__call__", "_encode_plus", "_convert_encoding", "_switch_to_input_mode")

Ids = tuple[int, ...]


class PieceTokenizer:
    """Gives the ids of `tokenizer(text, ...)`, remembering at most `capacity` tokens of earlier texts."""

    def __init__(self, tokenizer: Any, markers: list[str], capacity: int) -> None:
        # A private copy: Transformers sets truncation on the shared one at every call.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._marker = re.compile("|".join(map(re.escape, markers)))
        self._keeps_tail = tokenizer.truncation_side == "left"
        self._opening, self._closing = self._find_special_tokens(markers[0])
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
        """Each cut depends on the text before it alone, so a growing chat keeps its pieces."""
        start = 0
        while marker := self._marker.search(text, start + PIECE_CHARS):
            yield text[start : marker.start()]
            start = marker.start()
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


def find_markers(tokenizer: Any) -> list[str]:
    """Added tokens before which any text can be cut without changing its ids; none where that is unproved."""
    if not _is_plain_fast_tokenizer(tokenizer):
        return []
    backend = tokenizer.backend_tokenizer
    added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
    template = f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
    # Neither bracket is a word or a space, which the neighbours' `single_word` and `rstrip` would look at.
    candidates = [token for token in added if token.content[0] in "<[" and not token.normalized]
    candidates.sort(key=lambda token: token.content not in template)
    markers = [token.content for token in candidates[:MAX_MARKERS] if _always_splits(token.content, added)]
    return markers if markers and _wraps_text_once(backend, markers[0]) else []


def _is_plain_fast_tokenizer(tokenizer: Any) -> bool:
    """Whether calling `tokenizer` is one deterministic run of the Rust pipeline, added tokens included."""
    if not isinstance(tokenizer, TokenizersBackend) or type(tokenizer.backend_tokenizer) is not Tokenizer:
        return False
    classes = type(tokenizer).__mro__
    for cls in classes[: classes.index(TokenizersBackend)]:
        is_pool = issubclass(cls, ThreadSafeHFTokenizerMixin)
        if not is_pool and any(hook in vars(cls) for hook in _ENCODING_HOOKS):
            return False
    model = tokenizer.backend_tokenizer.model
    is_random = getattr(model, "dropout", None) or getattr(model, "alpha", None)
    return not is_random and not tokenizer.split_special_tokens


def _always_splits(marker: str, added: list[AddedToken]) -> bool:
    """Whether an added token starts at each `marker` in a text, whatever stands before it."""
    for token in added:
        content = token.content
        if content.startswith(marker) and (token.lstrip or token.single_word):
            return False
        tails = (content[start:] for start in range(1, len(content)) if content[start] == marker[0])
        if any(tail.startswith(marker) or marker.startswith(tail) for tail in tails):
            return False
    return True


def _wraps_text_once(backend: Tokenizer, marker: str) -> bool:
    processor = backend.post_processor
    num_special = processor.num_special_tokens_to_add(False) if processor else 0
    return len(backend.encode(marker, add_special_tokens=True)) == num_special + 1
