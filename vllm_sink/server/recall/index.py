"""One BM25 index for each chat, in SQLite's FTS5, so that no score depends on another chat."""

import contextlib
import heapq
import itertools
import json
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cachetools import LRUCache

from vllm_sink.server.recall.history import Entry, History, split
from vllm_sink.server.recall.words import query_phrases, spaced

# What answers a question is often said just before or after the words that match it.
NEIGHBOUR_WEIGHTS = {0: 1.0, -1: 0.4, 1: 0.4, -2: 0.15, 2: 0.15}
# A search scores about this many matches: in a long chat it leaves out the commonest words.
MAX_MATCHES = 2000
CAPACITY_BYTES = 2**29
# For the index of a chat's previous turn, in messages.
MAX_LOOK_BACK = 4096

_SCHEMA = """
CREATE TABLE parts (id INTEGER PRIMARY KEY, position INTEGER, speaker TEXT, text TEXT, is_first, is_last);
CREATE VIRTUAL TABLE words USING fts5(
    text, content='', tokenize="porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
);
"""


class Part(NamedTuple):
    id: int
    position: int
    speaker: str
    text: str
    is_first: bool
    is_last: bool


class Index:
    """Of the first `end` positions of a chat. One thread at a time may use it."""

    def __init__(self, part_bytes: int) -> None:
        self.end = 0
        self._part_bytes = part_bytes
        self._num_parts = 0
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.executescript(_SCHEMA)

    @property
    def num_bytes(self) -> int:
        return self._value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")

    def extend(self, entries: Iterable[Entry], end: int) -> None:
        with self._db:
            self._add(entries)
        self.end = end

    @contextlib.contextmanager
    def extended_for_now(self, entries: Iterable[Entry]) -> Iterator[None]:
        num_parts = self._num_parts
        self._add(entries)
        yield
        self._db.rollback()
        self._num_parts = num_parts

    def _add(self, entries: Iterable[Entry]) -> None:
        for position, speaker, text in entries:
            texts, first = list(split(text, self._part_bytes)), self._num_parts
            self._num_parts += len(texts)
            parts = [
                Part(id, position, speaker, part, id == first, id == self._num_parts - 1)
                for id, part in enumerate(texts, first)
            ]
            self._db.executemany("INSERT INTO parts VALUES (?, ?, ?, ?, ?, ?)", parts)
            words = ((part.id, spaced(part.text)) for part in parts)
            self._db.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", words)

    def search(self, text: str, limit: int) -> list[tuple[float, Part]]:
        """The best parts, best first. Of equals, the later one comes first."""
        scores: defaultdict[int, float] = defaultdict(float)
        if query := self._query(text):
            best = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ? ORDER BY 2 DESC, 1 DESC LIMIT ?"
            for id, score in self._db.execute(best, (query, 4 * limit)):
                for distance, weight in NEIGHBOUR_WEIGHTS.items():
                    scores[id + distance] += weight * score
        ids = heapq.nlargest(limit, scores, key=lambda id: (scores[id], id))
        rows = self._db.execute(
            "SELECT * FROM parts WHERE id IN (SELECT value FROM json_each(?))", (json.dumps(ids),)
        )
        parts = {row[0]: Part(*row) for row in rows}
        return [(scores[id], parts[id]) for id in ids if id in parts]

    def _query(self, text: str) -> str:
        """Each phrase is quoted, so the user's text is never FTS5's syntax."""
        count = "SELECT count(*) FROM (SELECT 1 FROM words WHERE words MATCH ? LIMIT ?)"
        phrases = ['"{}"'.format(phrase.replace('"', '""')) for phrase in query_phrases(text)]
        counts = {phrase: self._value(count, phrase, MAX_MATCHES) for phrase in phrases}
        rarest: list[str] = []
        num_matches = 0
        for phrase in sorted(filter(counts.get, counts), key=counts.__getitem__):
            if (num_matches := num_matches + counts[phrase]) > MAX_MATCHES and rarest:
                break
            rarest.append(phrase)
        return " OR ".join(rarest)

    def _value(self, statement: str, *parameters: object) -> int:
        return self._db.execute(statement, parameters).fetchone()[0]


class Indexes:
    """Those of recent chats, by their content. A chat's next turn takes its index over and extends it."""

    def __init__(self) -> None:
        self._idle: LRUCache[tuple[object, int], Index] = LRUCache(
            CAPACITY_BYTES, lambda index: index.num_bytes
        )
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def of(self, history: History, end: int, part_bytes: int) -> Iterator[Index]:
        prefixes = itertools.islice(history.prefixes(end), MAX_LOOK_BACK)
        key, keyed_end = longest = next(prefixes, (None, 0))
        taken = (self._take((earlier, part_bytes)) for earlier, _ in itertools.chain([longest], prefixes))
        index = next(filter(None, taken), None) or Index(part_bytes)
        index.extend(history.read(index.end, keyed_end), keyed_end)
        with index.extended_for_now(history.read(keyed_end, end)):
            yield index
        # The cache refuses an index that is larger than all of it.
        with self._lock, contextlib.suppress(ValueError):
            self._idle[key, part_bytes] = index

    def _take(self, key: tuple[object, int]) -> Index | None:
        with self._lock:
            return self._idle.pop(key, None)
