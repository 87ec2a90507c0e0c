"""The store's own code on both databases: opening, expiry, failures, and what recall reads."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sql
from fastapi import HTTPException
from media.watching import picture_url
from server.chatting import user

from store.postgres import PASSWORD, running_postgres
from store.storing import query
from vllm_sink.policy import PolicyError
from vllm_sink.server.store import schema
from vllm_sink.server.store.chats import Chats, Turn
from vllm_sink.server.store.database import Database
from vllm_sink.server.store.items import new_id
from vllm_sink.server.store.media import restore_media
from vllm_sink.server.store.stored_chat import Carry, StoredChat

KEY = "key"


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as running:
        yield running


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/chats.db"
    url = request.getfixturevalue("postgres").url
    schema.tables.drop_all(Database(url).engine)
    return url


@pytest.fixture
def chats(url):
    chats = Chats(Database(url), days=1)
    yield chats
    chats.database.engine.dispose()


def add(chats, place, *texts):
    name = new_id("resp")
    chats.add_turn(place, Turn(KEY, None, list(map(user, texts)), [], {}, {"id": name}))
    return chats.response(KEY, name)


def said(place):
    return [item["content"] for item in place.transcript.read(0, place.transcript.length)]


def images_of(place):
    items = place.transcript.read(0, place.transcript.length)
    whole = [restore_media(item, place.transcript.read_media)["content"] for item in items]
    return [part["image_url"] for parts in whole for part in parts if "image_url" in part]


def count_rows(chats, *tables):
    with chats.database.transaction() as connection:
        tables = tables or (schema.chats, schema.branches, schema.items, schema.responses)
        return [connection.scalar(sql.select(sql.func.count()).select_from(table)) for table in tables]


def test_replicas_start_together_and_fork_one_response_at_once(url):
    with ThreadPoolExecutor(6) as threads:
        replicas = list(threads.map(lambda _: Chats(Database(url), days=1), range(6)))
        root = add(replicas[0], replicas[0].new_chat(), "root")
        forks = list(threads.map(lambda n: add(replicas[n % 6], root, str(n)), range(24)))
    assert list(map(said, forks)) == [["root", str(n)] for n in range(24)]
    for response in (root, *forks):
        replicas[0].delete_response(response)
    assert count_rows(replicas[0]) == [0, 0, 0, 0]


def test_items_added_at_once_all_arrive_and_can_be_deleted(chats):
    place = chats.create_conversation(KEY, {}, [])
    with ThreadPoolExecutor(6) as threads:
        added = list(threads.map(lambda n: chats.add_items(place, [user(f"{n}\0")]), range(24)))
        list(threads.map(lambda rows: chats.delete_item(place, rows[0][0]), added[::2]))
    assert sorted(said(chats.conversation(KEY, place.id))) == sorted(f"{n}\0" for n in range(1, 24, 2))
    with pytest.raises(HTTPException, match="409"):
        add(chats, place, "late")


def test_an_image_is_kept_once_for_all_forks_and_goes_with_its_chat(chats):
    shown = [{"type": "input_image", "image_url": picture_url(0)}]
    root = add(chats, chats.new_chat(), "root")
    with ThreadPoolExecutor(4) as threads:
        forks = list(threads.map(lambda _: add(chats, root, shown), range(4)))
    assert [images_of(fork) for fork in forks] == [[picture_url(0)]] * 4
    assert count_rows(chats, schema.media) == [1]
    for response in forks:
        chats.delete_response(response)
    assert count_rows(chats, schema.media, schema.media_uses) == [0, 0]


def test_a_chat_expires_as_a_whole_a_while_after_its_last_change(chats, monkeypatch):
    now = time.time()
    idle, root = (add(chats, chats.new_chat(), text) for text in ("idle", "root"))
    monkeypatch.setattr(time, "time", lambda: now + 23 * 3600)
    add(chats, root, "later")
    monkeypatch.setattr(time, "time", lambda: now + 25 * 3600)
    with pytest.raises(HTTPException, match="404"):
        chats.response(KEY, idle.id)
    chats.delete_expired()
    assert said(chats.response(KEY, root.id)) == ["root"] and count_rows(chats) == [1, 1, 2, 2]


def test_prefixes_have_equal_keys_only_for_equal_items(chats):
    root = add(chats, chats.new_chat(), *map(str, range(1100)))
    places = [
        root,
        *(add(chats, root, *[text] * 70) for text in "ab"),
        add(chats, chats.new_chat(), *"x" * 1100),
    ]
    conversation = chats.create_conversation(KEY, {}, [user(str(n)) for n in range(70)])
    contents, keys = {}, []

    def note(place):
        stored = StoredChat(place.transcript, Carry(), [user("new")])
        prefixes, items = list(stored.prefixes(len(stored.items))), stored.read(0, len(stored.items))
        assert [stop - 1 for _, stop in reversed(prefixes)] == stored.loaded[:-1] and items == stored.items
        for key, stop in prefixes:
            assert contents.setdefault(key, items[:stop]) == items[:stop]
        keys.append({key for key, _ in prefixes})

    for place in (*places, conversation):
        note(place)
    chats.delete_item(conversation, conversation.transcript.read_with_ids(0, 1)[0][0])
    note(chats.conversation(KEY, conversation.id))
    assert keys[0] == keys[1] & keys[2] and not keys[0] & keys[3]


def test_a_full_disk_leaves_nothing_half_written(tmp_path):
    chats = Chats(Database(f"sqlite:///{tmp_path}/chats.db"), days=1)
    root, engine = add(chats, chats.new_chat(), "root"), chats.database.engine
    before = count_rows(chats)
    # SQLite fails at this size as it does when the disk has no more room.
    sql.event.listen(
        engine, "checkout", lambda connection, *_: connection.execute("PRAGMA max_page_count=40")
    )
    with pytest.raises(HTTPException, match=r"507.*Nothing was stored"):
        add(chats, root, *["x" * 1000] * 1000)
    assert count_rows(chats) == before
    assert said(add(chats, root, "small")) == ["root", "small"] and count_rows(chats)[1] == 1


def test_the_store_of_the_first_release_can_be_read(tmp_path):
    """A server wrote the file. Never write it anew: later versions must upgrade it."""
    path = shutil.copy(Path(__file__).with_name("version-1.db"), tmp_path)
    chats = Chats(Database(f"sqlite:///{path}"), days=1)
    names = [name for (name,) in query(path, "SELECT id FROM kv_responses ORDER BY rowid")]
    root, long, fork, in_conversation = (chats.response("unused", name) for name in names)
    assert json.loads(chats.response_body(fork))["previous_response_id"] == root.id
    assert said(fork)[::2] == ["Root.", "Fork."]
    stored = StoredChat(long.transcript, Carry(**long.carry), [])
    assert stored.loaded[0] == 0 and stored.loaded[-1] == 63 and len(stored.loaded) < 20
    long.check_salt("pepper")
    conversation = chats.conversation("unused", in_conversation.chat)
    assert conversation.row.metadata == {"topic": "pumps"} and said(conversation)[:2] == ["First.", "Second."]


def test_the_store_of_version_2_can_be_read_with_its_media(tmp_path):
    """A server wrote this file too. Never write it anew."""
    path = shutil.copy(Path(__file__).with_name("version-2.db"), tmp_path)
    chats = Chats(Database(f"sqlite:///{path}"), days=1)
    ((name,),) = query(path, "SELECT id FROM kv_responses ORDER BY rowid DESC LIMIT 1")
    assert images_of(chats.response("unused", name)) == [picture_url(seed, 32, 32) for seed in (0, 1, 0)]


def test_tables_of_another_version_are_refused(tmp_path):
    Database(url := f"sqlite:///{tmp_path}/chats.db")
    assert (tmp_path / "chats.db").stat().st_mode & 0o077 == 0
    query(tmp_path / "chats.db", "UPDATE kv_version SET version = 3")
    with pytest.raises(PolicyError, match="version 3"):
        Database(url)


@pytest.mark.parametrize(
    "url",
    [
        f"mysql://a:{PASSWORD}@127.0.0.1/b",
        f"postgresql://a:x@{PASSWORD}@127.0.0.1/b",
        f"postgresql://a:{PASSWORD}/b",
        PASSWORD,
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite:////no/such/folder/chats.db",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(PolicyError, match="--kv-session-store") as caught:
        Database(url)
    assert PASSWORD not in str(caught.getrepr(style="native"))
