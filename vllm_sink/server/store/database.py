"""The connection to the store. Its URL holds a password, so no message here repeats it."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError
from vllm.logger import init_logger

from vllm_sink.policy import PolicyError
from vllm_sink.server.store import schema
from vllm_sink.server.store.errors import store_failed

logger = init_logger("vllm." + __name__)

T = TypeVar("T")

NUM_THREADS = 8
WAIT_SECONDS = 10
# Without these, a request would wait for many minutes on a host that has gone silent.
_POSTGRES_DEFAULTS = {
    "connect_timeout": str(WAIT_SECONDS),
    "tcp_user_timeout": str(WAIT_SECONDS * 1000),
    "keepalives_idle": str(WAIT_SECONDS),
    "keepalives_interval": "2",
}
_POSTGRES_DISK_FULL = "53100"
_SQLITE_PRAGMAS = ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=ON")


class Database:
    def __init__(self, url: str) -> None:
        try:
            self.engine = _engine(url)
            version = self._prepare()
        except (DBAPIError, OSError) as error:
            raise PolicyError(f"Cannot open --kv-session-store: {_cause(error)}") from None
        if version != schema.VERSION:
            raise PolicyError(
                f"The tables of --kv-session-store have version {version}, and this vllm-sink reads version "
                f"{schema.VERSION}. Use the release that wrote them, or another database."
            )
        # Threads of its own: a slow database must not hold up requests that do not use it.
        self._threads = ThreadPoolExecutor(NUM_THREADS, "chat-store")

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    @contextmanager
    def transaction(self) -> Iterator[sql.Connection]:
        try:
            with self.engine.begin() as connection:
                yield connection
        except SQLAlchemyError as error:
            cause = _cause(error)
            logger.error("The chat store failed: %s", cause)
            raise store_failed(_is_full(cause)) from None

    def _prepare(self) -> int:
        # Of replicas that start together on an empty database, all but one may fail at first.
        for _ in range(2):
            with suppress(DBAPIError):
                return self._version()
        return self._version()

    def _version(self) -> int:
        with self.engine.begin() as connection:
            connection.execute(sql.schema.CreateTable(schema.version, if_not_exists=True))
            if (version := connection.scalar(sql.select(schema.version))) not in (None, 1):
                return version
            # This write makes the other replicas wait until all the tables are there.
            write = schema.version.insert() if version is None else schema.version.update()
            connection.execute(write.values(version=schema.VERSION))
            schema.tables.create_all(connection)
            return schema.VERSION


def _engine(text: str) -> sql.Engine:
    options = {"hide_parameters": True, "pool_size": NUM_THREADS, "pool_timeout": WAIT_SECONDS}
    url = _parse(text)
    if url.drivername == "sqlite":
        Path(url.database).touch(mode=0o600)
        engine = sql.create_engine(url, connect_args={"timeout": WAIT_SECONDS}, **options)
        sql.event.listen(engine, "connect", _set_pragmas)
        return engine
    url = url.set(drivername="postgresql+psycopg", query={**_POSTGRES_DEFAULTS, **url.query})
    try:
        return sql.create_engine(url, pool_pre_ping=True, **options)
    except ImportError:
        raise PolicyError("A PostgreSQL store needs its driver: pip install 'vllm-sink[postgres]'.") from None


def _parse(text: str) -> sql.URL:
    with suppress(ArgumentError, ValueError):
        url = sql.make_url(text.strip())
        is_file = url.drivername == "sqlite" and url.database not in (None, "", ":memory:") and not url.host
        # After a bare @ in a password, the rest of it would pass for the host, which errors name.
        if is_file or (url.drivername in ("postgresql", "postgres") and text.count("@") <= 1):
            return url
    raise PolicyError(
        "--kv-session-store must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE, with any "
        "other @ written as %40."
    )


def _set_pragmas(connection: sqlite3.Connection, _: object) -> None:
    for pragma in _SQLITE_PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _cause(error: Exception) -> BaseException:
    return getattr(error, "orig", None) or error


def _is_full(cause: BaseException) -> bool:
    return (
        getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or getattr(cause, "sqlstate", None) == _POSTGRES_DISK_FULL
    )
