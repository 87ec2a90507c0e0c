"""The store's tables. Any change to them, or to the JSON in them, needs a new `VERSION` and an upgrade.

A chat is a tree. Its items are rows of branches, numbered from the chat's start, and each is stored once. A
turn extends its branch, or starts another if it follows a response that has been continued before.
"""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

VERSION = 2

tables = MetaData()


def _part_of(name: str, whole: str, **options: Any) -> Column:
    return Column(name, Text, ForeignKey(f"{whole}.id", ondelete="CASCADE"), nullable=False, **options)


version = Table("kv_version", tables, Column("version", Integer, primary_key=True, autoincrement=False))

chats = Table(
    "kv_chats",
    tables,
    # A conversation's id is that of its chat, and of its one branch.
    Column("id", Text, primary_key=True),
    # Digests. A conversation has no salt until its first turn.
    Column("api_key", Text, nullable=False),
    Column("cache_salt", Text),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False, index=True),
    # The rest is for conversations. The revision counts the items that were deleted.
    Column("revision", BigInteger, nullable=False, default=0),
    Column("metadata", JSON),
    Column("carry", JSON),
)

branches = Table(
    "kv_branches",
    tables,
    Column("id", Text, primary_key=True),
    _part_of("chat", "kv_chats", index=True),
    # The items before `start` are the parent's.
    Column("parent", Text, index=True),
    Column("start", BigInteger, nullable=False),
    Column("stop", BigInteger, nullable=False),
)

items = Table(
    "kv_items",
    tables,
    _part_of("branch", "kv_branches", primary_key=True),
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("id", Text, nullable=False, index=True),
    Column("body", LargeBinary, nullable=False),
)

# The data of images, video and audio. An item holds `STORED` and the digest in its place. Version 1 had
# neither table, and its items hold their data.
media = Table(
    "kv_media",
    tables,
    _part_of("chat", "kv_chats", primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

media_uses = Table(
    "kv_media_uses",
    tables,
    Column("branch", Text, primary_key=True),
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("digest", Text, primary_key=True, index=True),
    ForeignKeyConstraint(
        ["branch", "position"],
        ["kv_items.branch", "kv_items.position"],
        ondelete="CASCADE",
        onupdate="CASCADE",
    ),
)

responses = Table(
    "kv_responses",
    tables,
    Column("id", Text, primary_key=True),
    _part_of("branch", "kv_branches"),
    Column("input_stop", BigInteger, nullable=False),
    Column("stop", BigInteger, nullable=False),
    Column("carry", JSON, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("ix_kv_responses_branch", "branch", "stop"),
)
