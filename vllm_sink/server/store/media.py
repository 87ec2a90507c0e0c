"""Keeps a chat's images, video and audio apart from its items, and each of them once.

A turn then loads the items of a long stream without their data.
"""

from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from vllm_sink.server.media.parts import (
    STORED,
    Part,
    digest_of,
    field_of,
    is_inline,
    source_of,
    stored_digest,
    with_source,
)
from vllm_sink.server.store.errors import changed_meanwhile
from vllm_sink.server.store.items import PART_LISTS, Item
from vllm_sink.server.store.schema import branches, media, media_uses


def take_media(item: Item) -> tuple[Item, dict[str, str]]:
    """The item without its data, and the data by digest."""
    taken = {}

    def take(part: Part) -> Part:
        if not is_inline(part):
            return part
        taken[digest := digest_of(source_of(part))] = source_of(part)
        return with_source(part, STORED + digest)

    return _map_media(item, take), taken


def restore_media(item: Item, read: Callable[[str], str]) -> Item:
    return _map_media(
        item, lambda part: with_source(part, read(digest)) if (digest := stored_digest(part)) else part
    )


def insert_media(connection: Any, chat: str, branch: str, by_position: dict[int, dict[str, str]]) -> None:
    uses = [
        {"branch": branch, "position": position, "digest": digest}
        for position, taken in by_position.items()
        for digest in taken
    ]
    if uses:
        insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(media)
        connection.execute(insert.on_conflict_do_nothing(), list(_rows(chat, by_position)))
        connection.execute(media_uses.insert(), uses)


def read_media(connection: Any, chat: str, digest: str) -> str:
    body = connection.scalar(sql.select(media.c.body).where(media.c.chat == chat, media.c.digest == digest))
    if body is None:
        raise changed_meanwhile()
    return body.decode(errors="surrogatepass")


def erase_unused_media(connection: Any, chat: str) -> None:
    is_used = sql.exists().where(
        media_uses.c.digest == media.c.digest, branches.c.id == media_uses.c.branch, branches.c.chat == chat
    )
    connection.execute(media.delete().where(media.c.chat == chat, ~is_used))


def _rows(chat: str, by_position: dict[int, dict[str, str]]) -> Iterator[dict[str, Any]]:
    distinct = {digest: data for taken in by_position.values() for digest, data in taken.items()}
    for digest, data in distinct.items():
        yield {"chat": chat, "digest": digest, "body": data.encode(errors="surrogatepass")}


def _map_media(item: Item, change: Callable[[Part], Part]) -> Item:
    lists = {name: item[name] for name in PART_LISTS if isinstance(item.get(name), list)}
    return item | {
        name: [change(part) if field_of(part) else part for part in parts] for name, parts in lists.items()
    }
