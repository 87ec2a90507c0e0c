"""A text file as tokens, in memory that does not grow with the file."""

import io
import json
import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from vllm_sink.tools.errors import UserError

PIECE_CHARACTERS = 2**16
CONTEXT_CHARACTERS = 2**10


def read_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text, with plain line ends. An empty or unreadable start is reported at once."""
    pieces = _decode(path, encoding)
    first = next(pieces, "")
    if not first.strip():
        raise UserError(f"{path} has no text in it.")
    return chain([first], pieces)


def _decode(path: Path, encoding: str | None) -> Iterator[str]:
    with path.open("rb") as raw, decoding(path, raw, encoding) as text:
        while piece := text.read(PIECE_CHARACTERS):
            yield piece + text.readline(PIECE_CHARACTERS)


@contextmanager
def decoding(
    path: Path, raw: io.BufferedReader, encoding: str | None, errors: str = "strict"
) -> Iterator[io.TextIOWrapper]:
    """The text of an open file, with plain line ends and no byte order mark."""
    try:
        yield io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek()), errors)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"Cannot read {path} as text: {error}. Save it as UTF-8, or name its --encoding."
        ) from error


def encode_pieces(pieces: Iterable[str], encode: Callable[[str], list[int]]) -> Iterator[int]:
    """The tokens of the joined pieces. Each piece is encoded behind the end of the one before it."""
    context = ""
    held: list[int] = []
    for piece in pieces:
        alone, joined = encode(context), encode(context + piece)
        num_same = sum(takewhile(bool, map(operator.eq, alone, joined)))
        # The piece can change the last tokens before it, so those were held back.
        held[len(held) - (len(alone) - num_same) :] = joined[num_same:]
        context = (context + piece)[-CONTEXT_CHARACTERS:]
        num_settled = max(0, len(held) - len(encode(context)))
        yield from held[:num_settled]
        del held[:num_settled]
    yield from held


def plain_encoder(tokenizer: Any) -> Callable[[str], list[int]]:
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text, such as a BOS token. It is the first sink."""
    marked = tokenizer.encode("a")
    return marked[: marked.index(plain_encoder(tokenizer)("a")[0])]


def tokenize(pieces: Iterable[str], tokenizer: Any, limit: int | None = None) -> np.ndarray:
    """Up to `limit` tokens, mapped from a temporary file."""
    tokens = islice(chain(opening_tokens(tokenizer), encode_pieces(pieces, plain_encoder(tokenizer))), limit)
    with tempfile.TemporaryFile() as file:
        while batch := list(islice(tokens, PIECE_CHARACTERS)):
            file.write(np.array(batch, np.int32).tobytes())
        return np.memmap(file, np.int32, "r") if file.tell() else np.empty(0, np.int32)
