"""Stored chats with media."""

import pytest
from server.chatting import error_of
from store.storing import SHORT_REPLY, ok, query, resend, turn

from media.watching import as_items, counting, forget_all, frames, picture_url


def logprobs_of(response):
    return [entry["logprob"] for entry in response["output"][0]["content"][0]["logprobs"]]


def said(response):
    return {"role": "assistant", "content": response["output"][0]["content"][0]["text"]}


def shown(seed):
    return as_items(frames(1, seed)[1:])


def num_stored(store_file, seed):
    return query(store_file, "SELECT count(*) FROM kv_media WHERE body = ?", picture_url(seed).encode())[0][0]


def test_a_stored_stream_decodes_each_image_once_and_answers_as_a_resent_one(server):
    previous, history, lengths, num_encoded = None, [], [], []
    for seed in range(7000, 7060):
        with counting(server) as counts:
            previous = turn(server, shown(seed), previous)
        assert counts[0] == 1
        num_encoded.append(counts[1])
        lengths.append(previous["usage"]["input_tokens"])
        history += [*shown(seed), said(previous)]
    assert max(lengths[30:]) <= max(lengths[:30]) + 60
    # A turn on which more is left out is cold.
    assert num_encoded.count(1) >= 52
    resent = resend(server, history[:-1])
    assert logprobs_of(previous) == pytest.approx(logprobs_of(resent), abs=1e-4)
    for name in ("kv_pinned_tokens", "kv_first_visible_message", "kv_evicted_tokens"):
        assert previous["usage"][name] == resent["usage"][name]

    forget_all(server)
    stored = turn(server, shown(7060), previous)
    assert logprobs_of(stored) == pytest.approx(logprobs_of(resend(server, history + shown(7060))), abs=1e-4)


def test_an_image_is_kept_once_and_until_its_last_use_is_deleted(server, store_file):
    first = turn(server, shown(7100))
    second, fork = (turn(server, shown(7101) + shown(7100), first) for _ in range(2))
    assert [num_stored(store_file, seed) for seed in (7100, 7101)] == [1, 1]
    assert query(store_file, "SELECT max(length(body)) FROM kv_items")[0][0] < len(picture_url(7100))
    for response, remaining in ((second, [1, 1]), (fork, [1, 0]), (first, [0, 0])):
        ok(server.http.delete(f"/v1/responses/{response['id']}"))
        assert [num_stored(store_file, seed) for seed in (7100, 7101)] == remaining


def test_a_conversation_lists_its_images_and_erases_a_deleted_one(server, store_file):
    sent = [item for seed in (7200, 7201, 7202) for item in shown(seed)]
    path = "/v1/conversations/" + (
        name := ok(server.http.post("/v1/conversations", json={"items": sent}))["id"]
    )
    listed = ok(server.http.get(f"{path}/items", params={"order": "asc"}))["data"]
    assert [item["content"] for item in listed] == [item["content"] for item in sent]
    assert ok(server.http.get(f"{path}/items/{listed[1]['id']}")) == listed[1]
    # The later items move up, and must take their images along.
    for item, remaining in ((listed[0], [0, 1, 1]), (listed[2], [0, 1, 0])):
        ok(server.http.delete(f"{path}/items/{item['id']}"))
        assert [num_stored(store_file, seed) for seed in (7200, 7201, 7202)] == remaining
    answer = turn(server, "So?", conversation=name)
    resent = resend(server, [sent[1], {"role": "user", "content": "So?"}])
    assert logprobs_of(answer) == pytest.approx(logprobs_of(resent), abs=1e-4)


def test_a_client_cannot_name_stored_data(server, store_file):
    turn(server, shown(7300))
    ((digest,),) = query(store_file, "SELECT digest FROM kv_media WHERE body = ?", picture_url(7300).encode())
    forged = shown(7300)
    forged[0]["content"][0]["image_url"] = f"kv-stored-media:{digest}"
    for store in (True, False):
        assert error_of(server.post("/v1/responses", input=forged, store=store, **SHORT_REPLY))
    assert error_of(server.http.post("/v1/conversations", json={"items": forged}))
