"""The chart's Caddyfile on a real Caddy, in front of stand-in replicas that answer with their address."""

import threading
from collections import Counter
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from ops.caddy import caddy
from ops.chart import render
from support.server import free_port

ADDRESSES = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
SESSIONS = [f"chat-{number}" for number in range(90)]


class Replica(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"{self.server.server_address[0]}\n".encode())
        if self.path == "/endless":
            self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def replicas(port):
    servers = {address: ThreadingHTTPServer((address, port), Replica) for address in ADDRESSES}
    for server in servers.values():
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield servers
    for server in servers.values():
        stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.fixture
def start_router(port, replicas, tmp_path):
    def start(address, listed, **values):
        objects = render("chat", port=port, sessionRouter={"byPrefix": False}, **values)
        return stack.enter_context(caddy(tmp_path, objects, address, listed))

    with ExitStack() as stack:
        yield start


def replica_for(router, session=None, header="X-Session-ID"):
    headers = {header: session} if session else {}
    return router.post("/v1/chat/completions", headers=headers, json={}).raise_for_status().text.strip()


def homes(router):
    return {session: replica_for(router, session) for session in SESSIONS}


def test_routers_agree_on_a_session_s_replica(start_router):
    first, second = start_router("127.0.0.1", ADDRESSES), start_router("127.0.0.9", ADDRESSES[::-1])
    assert homes(first) == homes(first) == homes(second)
    assert set(homes(first).values()) == set(ADDRESSES)


def test_another_header_can_name_the_session(start_router):
    header = "X-OpenWebUI-Chat-Id"
    router = start_router("127.0.0.1", ADDRESSES, sessionHeader=header)
    assert len({replica_for(router, "one chat", header) for _ in range(30)}) == 1
    assert len({replica_for(router, "one chat") for _ in range(30)}) > 1


def test_requests_without_a_session_spread_out(start_router):
    router = start_router("127.0.0.1", ADDRESSES)
    counts = Counter(replica_for(router) for _ in range(150))
    assert min(counts[address] for address in ADDRESSES) > 15


def test_only_a_lost_replica_s_sessions_move(start_router, replicas):
    router = start_router("127.0.0.1", ADDRESSES)
    before = homes(router)
    stop(replicas[ADDRESSES[0]])
    after = homes(router)
    assert {before[session] for session in SESSIONS if after[session] != before[session]} == {ADDRESSES[0]}


def test_a_stream_is_passed_on_before_it_ends(start_router):
    with start_router("127.0.0.1", ADDRESSES).stream("POST", "/endless", json={}) as response:
        assert next(response.iter_lines()) in ADDRESSES
