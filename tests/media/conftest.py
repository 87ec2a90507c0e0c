import pytest

from media.watching import serve_watcher


@pytest.fixture(scope="package")
def store_file(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "chats.db"


@pytest.fixture(scope="package")
def server(store_file):
    with serve_watcher("--kv-session-store", f"sqlite:///{store_file}", "--enable-scale-out") as running:
        yield running
