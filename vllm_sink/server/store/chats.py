"""Finds, extends and deletes stored chats. Every method blocks, and each change is one transaction.

A change starts by writing its chat's row. In both databases that makes other changes of the chat wait.
"""

import hashlib
import hmac
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sql

from vllm_sink.server.store.database import Database
from vllm_sink.server.store.errors import changed_meanwhile, not_found
from vllm_sink.server.store.items import Item, encode, new_id
from vllm_sink.server.store.media import erase_unused_media, insert_media, take_media
from vllm_sink.server.store.schema import branches, chats, items, responses
from vllm_sink.server.store.transcript import ID_PATTERN, Transcript

SECONDS_A_DAY = 86400
CONVERSATION = "conv"

_CONVERSATIONS = sql.select(chats, branches.c.id.label("branch"), branches.c.stop).where(
    chats.c.id == sql.bindparam("id"), branches.c.id == chats.c.id
)
_RESPONSES = (
    sql.select(*(column for column in chats.c if column.name != "carry"))
    .add_columns(responses.c.branch, responses.c.input_stop, responses.c.stop, responses.c.carry)
    .where(responses.c.id == sql.bindparam("id"), branches.c.id == responses.c.branch)
    .where(chats.c.id == branches.c.chat)
)


@dataclass(frozen=True)
class Place:
    """The end of a conversation, of a response, or of a chat that is still to be stored."""

    id: str
    chat: str
    transcript: Transcript
    row: Any = None

    @property
    def is_in_conversation(self) -> bool:
        return self.chat.startswith(CONVERSATION)

    @property
    def carry(self) -> Any:
        return self.row and self.row.carry

    def not_found(self) -> Exception:
        return not_found("Conversation" if self.id == self.chat else "Response", self.id)

    def check_salt(self, cache_salt: str | None) -> None:
        if self.row.cache_salt not in (None, _digest(self.chat, cache_salt)):
            raise self.not_found()


@dataclass(frozen=True)
class Turn:
    api_key: str
    cache_salt: str | None
    inputs: Sequence[Item]
    outputs: Sequence[Item]
    carry: Any
    response: dict[str, Any]


class Chats:
    def __init__(self, database: Database, days: float) -> None:
        self.database = database
        self._lifetime = days * SECONDS_A_DAY

    def new_chat(self, prefix: str = "chat") -> Place:
        chat = new_id(prefix)
        return Place(chat, chat, Transcript(self.database, chat, chat, length=0, revision=0))

    def conversation(self, api_key: str, conversation_id: str) -> Place:
        place = self._find(_CONVERSATIONS, api_key, conversation_id)
        if place is None or not place.is_in_conversation:
            raise not_found("Conversation", conversation_id)
        return place

    def response(self, api_key: str, response_id: str) -> Place:
        if (place := self._find(_RESPONSES, api_key, response_id)) is None:
            raise not_found("Response", response_id)
        return place

    def response_body(self, place: Place) -> bytes:
        with self.database.transaction() as connection:
            body = connection.scalar(sql.select(responses.c.body).where(responses.c.id == place.id))
        if body is None:
            raise place.not_found()
        return body

    def create_conversation(self, api_key: str, metadata: Any, first: Sequence[Item]) -> Place:
        place = self.new_chat(CONVERSATION)
        with self.database.transaction() as connection:
            self._create(connection, place, api_key, len(first), metadata=metadata)
            _insert(connection, place.chat, place.chat, 0, _with_new_ids(first))
        return self.conversation(api_key, place.id)

    def set_metadata(self, place: Place, metadata: Any) -> None:
        with self._changing(place, metadata=metadata):
            pass

    def add_items(self, place: Place, added: Sequence[Item]) -> list[tuple[str, Item]]:
        rows = _with_new_ids(added)
        with self._changing(place) as connection:
            stop = _resize(connection, place.chat, len(rows))
            _insert(connection, place.chat, place.chat, stop - len(rows), rows)
        return rows

    def add_turn(self, place: Place, turn: Turn) -> None:
        rows = [
            *_with_new_ids(turn.inputs),
            *((item.get("id") or new_id("item"), item) for item in turn.outputs),
        ]
        start, salt = place.transcript.length, _digest(place.chat, turn.cache_salt)
        with self.database.transaction() as connection:
            if place.row is None:
                branch = self._create(connection, place, turn.api_key, len(rows), cache_salt=salt)
            elif place.is_in_conversation:
                branch = self._extend_conversation(
                    connection, place, len(rows), cache_salt=salt, carry=turn.carry
                )
            else:
                branch = self._extend_or_fork(connection, place, len(rows))
            _insert(connection, place.chat, branch, start, rows)
            ends = {"input_stop": start + len(turn.inputs), "stop": start + len(rows)}
            response = {"id": turn.response["id"], "carry": turn.carry, "body": encode(turn.response)}
            connection.execute(responses.insert(), {"branch": branch, **ends, **response})

    def delete_item(self, place: Place, item_id: str) -> None:
        """The later items move up, so what the next turn may leave out has to be found anew."""
        of_chat = items.c.branch == place.chat
        if not ID_PATTERN.fullmatch(item_id):
            raise not_found("Item", item_id)
        with self._changing(place, revision=chats.c.revision + 1, carry=None) as connection:
            position = connection.scalar(
                items.delete().where(of_chat, items.c.id == item_id).returning(items.c.position)
            )
            if position is None:
                raise not_found("Item", item_id)
            # By way of negative numbers, because positions must be unique after each row's change.
            for later, moved in ((items.c.position > position, 0), (items.c.position < 0, -1)):
                connection.execute(
                    items.update().where(of_chat, later).values(position=moved - items.c.position)
                )
            later_responses = (responses.c.branch == place.chat) & (responses.c.input_stop > position)
            connection.execute(
                responses.update().where(later_responses).values(input_stop=responses.c.input_stop - 1)
            )
            _resize(connection, place.chat, -1)
            erase_unused_media(connection, place.chat)

    def delete_conversation(self, place: Place) -> None:
        with self.database.transaction() as connection:
            connection.execute(chats.delete().where(chats.c.id == place.chat))

    def delete_response(self, place: Place) -> None:
        with self._changing(place, expires_at=chats.c.expires_at) as connection:
            connection.execute(responses.delete().where(responses.c.id == place.id))
            if not place.is_in_conversation:
                _prune(connection, place.chat, place.transcript.branch)
                erase_unused_media(connection, place.chat)

    def delete_expired(self) -> None:
        """One chat at a time, so that other writers get their turn."""
        is_expired = chats.c.expires_at <= int(time.time())
        first = sql.select(chats.c.id).where(is_expired).limit(1).scalar_subquery()
        while True:
            with self.database.transaction() as connection:
                if not connection.execute(chats.delete().where(chats.c.id == first, is_expired)).rowcount:
                    return

    def _find(self, query: Any, api_key: str, name: str) -> Place | None:
        if not ID_PATTERN.fullmatch(name):
            return None
        with self.database.transaction() as connection:
            row = connection.execute(query, {"id": name}).first()
        if row is None or row.expires_at <= time.time():
            return None
        if not hmac.compare_digest(row.api_key, _digest(row.id, api_key)):
            return None
        return Place(name, row.id, Transcript(self.database, row.id, row.branch, row.stop, row.revision), row)

    def _create(self, connection: Any, place: Place, api_key: str, length: int, **values: Any) -> str:
        chat = place.chat
        times = {"created_at": int(time.time()), "expires_at": self._expiry()}
        connection.execute(chats.insert(), {"id": chat, "api_key": _digest(chat, api_key), **times, **values})
        connection.execute(branches.insert(), {"id": chat, "chat": chat, "start": 0, "stop": length})
        return chat

    def _extend_conversation(self, connection: Any, place: Place, num_items: int, **values: Any) -> str:
        revision, seen = self._lock(connection, place, **values), place.transcript
        if revision != seen.revision or _resize(connection, place.chat, num_items) != seen.length + num_items:
            raise changed_meanwhile()
        return place.chat

    def _extend_or_fork(self, connection: Any, place: Place, num_items: int) -> str:
        self._lock(connection, place)
        if connection.scalar(sql.select(responses.c.id).where(responses.c.id == place.id)) is None:
            raise place.not_found()
        parent, start = place.transcript.branch, place.transcript.length
        ends_here = (branches.c.id == parent) & (branches.c.stop == start)
        if connection.execute(branches.update().where(ends_here).values(stop=start + num_items)).rowcount:
            return parent
        fork = {"id": new_id("fork"), "chat": place.chat, "parent": parent}
        connection.execute(branches.insert(), {**fork, "start": start, "stop": start + num_items})
        return fork["id"]

    @contextmanager
    def _changing(self, place: Place, **values: Any) -> Iterator[Any]:
        with self.database.transaction() as connection:
            self._lock(connection, place, **values)
            yield connection

    def _lock(self, connection: Any, place: Place, **values: Any) -> int:
        """Renews the chat too. Gives its revision."""
        update = (
            chats.update().where(chats.c.id == place.chat).values({"expires_at": self._expiry(), **values})
        )
        if (revision := connection.scalar(update.returning(chats.c.revision))) is None:
            raise place.not_found()
        return revision

    def _expiry(self) -> int:
        return int(time.time() + self._lifetime)


def input_of(response: Place) -> Transcript:
    return replace(response.transcript, length=response.row.input_stop)


def _digest(chat: str, secret: str | None) -> str:
    return hmac.new(chat.encode(), encode(secret), hashlib.sha256).hexdigest()


def _with_new_ids(sent: Sequence[Item]) -> list[tuple[str, Item]]:
    """A client's own ids need not be unique, and lists are paged by id."""
    return [(new_id("item" if "role" not in item else "msg"), item) for item in sent]


def _insert(connection: Any, chat: str, branch: str, start: int, added: Sequence[tuple[str, Item]]) -> None:
    rows, media = [], {}
    for position, (item_id, whole) in enumerate(added, start):
        item, media[position] = take_media(whole)
        rows.append({"branch": branch, "position": position, "id": item_id, "body": encode(item)})
    if rows:
        connection.execute(items.insert(), rows)
        insert_media(connection, chat, branch, media)


def _resize(connection: Any, branch: str, change: int) -> int:
    update = branches.update().where(branches.c.id == branch).values(stop=branches.c.stop + change)
    return connection.scalar(update.returning(branches.c.stop))


def _prune(connection: Any, chat: str, branch: str | None) -> None:
    """Erase the items that lead to no response. Their positions are not used again on that branch."""
    while branch is not None:
        last_response = sql.select(sql.func.max(responses.c.stop)).where(responses.c.branch == branch)
        last_fork = sql.select(sql.func.max(branches.c.start)).where(branches.c.parent == branch)
        stops = [
            stop for query in (last_response, last_fork) if (stop := connection.scalar(query)) is not None
        ]
        if stops:
            connection.execute(items.delete().where(items.c.branch == branch, items.c.position >= max(stops)))
            return
        branch = connection.scalar(
            branches.delete().where(branches.c.id == branch).returning(branches.c.parent)
        )
    connection.execute(chats.delete().where(chats.c.id == chat))
