"""A turn decodes and encodes only its new items."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from server.chatting import ask, assistant, error_of, usage_of, user

from media.watching import (
    assert_exact,
    chat,
    counting,
    forget_all,
    frames,
    logprobs_of,
    picture,
    picture_url,
    serve_watcher,
)


def test_each_turn_of_a_resent_chat_costs_one_image(server):
    for count in range(1, 31):
        with counting(server) as counts:
            body = chat(server, frames(count, 4000))
        assert counts == [1, 1]
    assert_exact(body, frames(30, 4000))


def test_pictures_that_come_back_are_exact(server):
    messages = frames(1, 4100)
    for number in (1, 0, 1, 1, 2, 0, 2, 1, 0):
        messages += [assistant("Fine."), user([picture(4100 + number)])]
        assert_exact(chat(server, messages), messages)


def test_a_chat_is_exact_after_the_caches_are_flushed(server):
    before = chat(server, frames(30, 5000))
    forget_all(server)
    with counting(server) as counts:
        after = chat(server, frames(30, 5000))
    assert counts[0] == 30 and counts[1] < 12
    assert logprobs_of(after) == pytest.approx(logprobs_of(before), abs=1e-4)


def test_a_long_chat_is_cut_between_messages_and_keeps_its_answer(server):
    messages = frames(1100, 10000)
    with counting(server) as counts:
        body = chat(server, messages)
    assert counts[0] < 600
    num_kept = body["prompt_token_ids"].count(259)
    assert num_kept <= 513
    # Two layers reach back less than four of these turns.
    short = [*messages[:2], *messages[-20:]]
    assert logprobs_of(body) == pytest.approx(logprobs_of(chat(server, short)), abs=1e-4)
    whole = server.post("/tokenize", messages=frames(10, 10000)).json()["count"] + 1090 * 55
    assert body["usage"]["kv_evicted_tokens"] == pytest.approx(whole, rel=0.02)
    with counting(server) as counts:
        chat(server, frames(1101, 10000))
    assert counts == [1, 1]


def test_counting_a_chats_tokens_decodes_only_its_new_images(server):
    def count(messages):
        answer = server.post("/tokenize", messages=messages)
        assert answer.status_code == 200, answer.text
        return answer.json()["tokens"]

    count(frames(30, 4200))
    with counting(server) as counts:
        token_ids = count(frames(31, 4200))
    assert counts == [1, 0]
    # The engine has not been sent what was only counted.
    body = chat(server, frames(31, 4200))
    assert body["prompt_token_ids"] == token_ids
    assert_exact(body, frames(31, 4200))


def test_tenants_share_no_images(server):
    chat(server, frames(1, 6000), cache_salt="one")
    with counting(server) as counts:
        chat(server, frames(1, 6000), cache_salt="other")
    assert counts == [1, 1]


def test_a_uuid_stands_for_data_that_its_tenant_has_sent(server):
    first = chat(server, [user([{**picture(6001), "uuid": "mine"}])], cache_salt="one")
    alone = [user([{"type": "image_url", "image_url": None, "uuid": "mine"}])]
    assert logprobs_of(chat(server, alone, cache_salt="one")) == pytest.approx(logprobs_of(first), abs=1e-4)
    assert "Send its data" in error_of(ask(server, "chat", alone, cache_salt="other"))


def test_a_requests_processor_settings_give_other_tensors(server):
    smaller = {"size": {"shortest_edge": 32**2, "longest_edge": 64**2}}
    usual, small = (chat(server, frames(1, 6002), mm_processor_kwargs=given) for given in (None, smaller))
    for name in ("prompt_tokens", "kv_pinned_tokens"):
        assert usual["usage"][name] - small["usage"][name] == 18


@pytest.fixture
def camera():
    """A URL whose picture is that of `camera.seed`."""

    class Snapshot(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(base64.b64decode(picture_url(self.server.seed).partition(",")[2]))

    with HTTPServer(("127.0.0.1", 0), Snapshot) as host:
        threading.Thread(target=host.serve_forever).start()
        yield host
        host.shutdown()


def test_a_url_is_fetched_on_every_turn_and_decoded_when_it_has_changed(server, camera):
    messages = [
        user([{"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{camera.server_port}/"}}])
    ]
    for camera.seed, num_decoded in [(6003, 1), (6003, 0), (6004, 1)]:
        with counting(server) as counts:
            body = chat(server, messages)
        assert counts[0] == num_decoded
        assert_exact(body, [user([picture(camera.seed)])])


def test_a_rendered_chat_is_generated_from_elsewhere(server):
    messages = frames(6, 6100)
    rendered = server.post("/v1/chat/completions/render", messages=messages, max_tokens=2, temperature=0)
    answer = server.http.post("/inference/v1/generate", json=rendered.json())
    assert answer.status_code == 200, answer.text
    expected = chat(server, messages, max_tokens=2, allowed_token_ids=None)["choices"][0]["token_ids"]
    assert answer.json()["choices"][0]["token_ids"] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ("--mm-processor-cache-gb", 0),
        # Room for about four images.
        ("--mm-processor-cache-gb", 0.0005),
        ("--mm-processor-cache-type", "shm", "--tensor-parallel-size", 2),
    ],
    ids=["no cache", "a small cache", "shared memory"],
)
def test_other_processor_caches(flags):
    with serve_watcher(*flags) as server:
        for count in (1, 2, 3, 20, 21):
            for first_seed in (0, 100):
                body = chat(server, frames(count, first_seed))
        assert_exact(body, frames(21, 100))
        assert usage_of(ask(server, "chat", [*frames(2), assistant("Fine."), user([picture(0)] * 2)]))
