"""The JSON values in a file of lines, or in one array, each with its place. One is in memory at a time."""

import io
import json
from collections.abc import Iterator
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from vllm_sink.tools.errors import UserError
from vllm_sink.tools.text import PIECE_CHARACTERS, decoding

MESSAGE_KEYS = ("messages", "conversations", "conversation")
_NOT_UNICODE = "it is not UTF-8; name the file's --encoding"


class Malformed(Exception):
    """One chat cannot be replayed. The message is the cause."""


class Record(NamedTuple):
    place: str
    value: Any
    """A `Malformed` where the line is not JSON."""


def read_records(path: Path, raw: io.BufferedReader, encoding: str | None) -> Iterator[Record]:
    # Bad bytes are let through, to fail on their own line and not in the block that was read ahead.
    with decoding(path, raw, encoding, errors="surrogateescape") as text:
        pieces = _numbered_pieces(text)
        for first in pieces:
            if start := first[1].lstrip():
                pieces = chain([first], pieces)
                yield from _array_items(path, pieces) if start.startswith("[") else _lines(pieces)
                return


def body_of(record: Any) -> dict[str, Any]:
    """A batch file has each request under `body`."""
    if isinstance(record, Malformed):
        raise record
    body = record.get("body", record) if isinstance(record, dict) else None
    if not isinstance(body, dict) or body.keys().isdisjoint(MESSAGE_KEYS):
        raise Malformed('expected an object with "messages", "conversations", or a "body" with "messages"')
    return body


def _numbered_pieces(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    """Long lines come in pieces, since a whole array may be one line."""
    number = 1
    while piece := text.readline(PIECE_CHARACTERS):
        yield number, piece
        number += piece.endswith("\n")


def _lines(pieces: Iterator[tuple[int, str]]) -> Iterator[Record]:
    for number, group in groupby(pieces, key=itemgetter(0)):
        if line := "".join(piece for _, piece in group).strip():
            yield Record(f"line {number}", _parse(line))


def _parse(line: str) -> Any:
    try:
        line.encode()
        return json.loads(line)
    except UnicodeError:
        return Malformed(_NOT_UNICODE)
    except (ValueError, RecursionError) as error:
        return Malformed(f"it is not one whole JSON value ({str(error).replace('line 1 ', '')})")


def _array_items(path: Path, pieces: Iterator[tuple[int, str]]) -> Iterator[Record]:
    """After an error in an array, nothing tells where the next item starts, so it cannot be skipped."""
    parsed = ijson.sendable_list()
    parser = ijson.items_coro(parsed, "item", use_float=True)
    num_items = number = 0
    try:
        for number, piece in pieces:
            parser.send(piece.encode())
            for value in parsed:
                num_items += 1
                yield Record(f"item {num_items}, which ends on line {number}", value)
            parsed.clear()
        parser.close()
    except UnicodeError:
        raise UserError(f"{path}, line {number}: {_NOT_UNICODE}.") from None
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(
            f"{path}, line {number}: the JSON array breaks off or is invalid ({cause})."
        ) from None
