"""Reads the items on one path through a stored chat."""

import bisect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import sqlalchemy as sql

from vllm_sink.server.store.database import Database
from vllm_sink.server.store.errors import changed_meanwhile, not_found
from vllm_sink.server.store.items import Item
from vllm_sink.server.store.media import read_media, restore_media
from vllm_sink.server.store.schema import branches, items

ID_PATTERN = re.compile(r"[\w-]{1,128}", re.ASCII)


def _path() -> Any:
    """The branches from `:branch` back to the root, each with the position at which the path leaves it."""
    fork = (branches.c.parent, branches.c.start)
    last = sql.select(branches.c.id, *fork, branches.c.stop).where(branches.c.id == sql.bindparam("branch"))
    path = last.cte("path", recursive=True)
    # Not a join, for which PostgreSQL would scan the table at every fork.
    parents = [sql.select(column).where(branches.c.id == path.c.parent).scalar_subquery() for column in fork]
    return path.union_all(sql.select(path.c.parent, *parents, path.c.start).where(path.c.parent.is_not(None)))


_PATH = _path()
_BRANCHES = sql.select(_PATH.c.start, _PATH.c.id).order_by(_PATH.c.start, _PATH.c.stop)
# The sum keeps SQLite from scanning the index up to the branch's end, where the range's end is nearer.
_IN_RANGE = (
    sql.select(items.c.position)
    .join_from(_PATH, items, (items.c.branch == _PATH.c.id) & (items.c.position + 0 < _PATH.c.stop))
    .where(items.c.position >= sql.bindparam("start"), items.c.position < sql.bindparam("stop"))
    .order_by(items.c.position)
)
_BODIES = _IN_RANGE.add_columns(items.c.id, items.c.body)
_SIZES = _IN_RANGE.add_columns(sql.func.length(items.c.body))
_FIND = sql.select(items.c.position).where(
    items.c.id == sql.bindparam("id"), items.c.branch == _PATH.c.id, items.c.position < _PATH.c.stop
)


@dataclass(frozen=True)
class Transcript:
    """The first `length` items of a branch, those of its ancestors included. Every method blocks."""

    database: Database
    chat: str
    branch: str
    length: int
    revision: int

    def read(self, start: int, stop: int) -> list[Item]:
        """Without the data of their media."""
        return [item for _, item in self.read_with_ids(start, stop)]

    def read_with_ids(self, start: int, stop: int) -> list[tuple[str, Item]]:
        return [(item_id, json.loads(body)) for _, item_id, body in self._rows(_BODIES, start, stop)]

    def with_media(self, item: Item) -> Item:
        return restore_media(item, self.read_media)

    def read_media(self, digest: str) -> str:
        with self.database.transaction() as connection:
            return read_media(connection, self.chat, digest)

    def stop_within(self, start: int, stop: int, num_bytes: int) -> int:
        """Where the first of these items end that fit this size."""
        return start + _num_fitting(self._rows(_SIZES, start, stop), num_bytes)

    def start_within(self, start: int, stop: int, num_bytes: int) -> int:
        return stop - _num_fitting(self._rows(_SIZES, start, stop)[::-1], num_bytes)

    def position_of(self, item_id: str) -> int:
        found = self._query(_FIND, id=item_id) if ID_PATTERN.fullmatch(item_id) else []
        if not found or found[0].position >= self.length:
            raise not_found("Item", item_id)
        return found[0].position

    def prefixes(self, length: int) -> Iterator[tuple[object, int]]:
        """A key for the first `length` items, then for ever fewer. Equal keys mean equal items.

        The branch that holds an item settles all the items before it, until one is deleted.
        """
        path = self._query(_BRANCHES) if length else []
        for stop in range(length, 0, -1):
            branch = path[bisect.bisect_left(path, stop, key=lambda row: row.start) - 1]
            yield (branch.id, self.revision, stop), stop

    def _rows(self, query: Any, start: int, stop: int) -> list[Any]:
        if start >= (stop := min(stop, self.length)):
            return []
        rows = self._query(query, start=start, stop=stop)
        if len(rows) != stop - start:
            raise changed_meanwhile()
        return rows

    def _query(self, query: Any, **values: Any) -> list[Any]:
        with self.database.transaction() as connection:
            return connection.execute(query, {"branch": self.branch, **values}).all()


def _num_fitting(rows: list[Any], num_bytes: int) -> int:
    """The first counts even if it is larger."""
    totals = list(accumulate(size for _, size in rows))
    return max(bisect.bisect(totals, num_bytes), min(len(rows), 1))
