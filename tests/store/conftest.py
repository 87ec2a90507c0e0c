import pytest

from store.storing import serve_store


@pytest.fixture(scope="package")
def store_file(tmp_path_factory):
    return tmp_path_factory.mktemp("store") / "chats.db"


@pytest.fixture(scope="package")
def server(store_file):
    with serve_store(f"sqlite:///{store_file}") as running:
        yield running
