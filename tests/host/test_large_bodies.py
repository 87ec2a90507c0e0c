"""A large request body parses to what Starlette gives."""

import asyncio
import json

import pytest
from starlette.requests import Request

from vllm_sink.patches import frontend
from vllm_sink.patches.frontend.large_bodies import LARGE_BODY_BYTES

IDS = ",".join(str(1000 + index % 50) for index in range(LARGE_BODY_BYTES // 4))


def parse(body):
    async def receive():
        return {"type": "http.request", "body": body}

    frontend.install()
    return asyncio.run(Request({"type": "http"}, receive).json())


def test_equal_ids_are_one_object():
    ids = parse(f'{{"prompt": [{IDS}]}}'.encode())["prompt"]
    assert ids == json.loads(f"[{IDS}]")
    assert len(set(map(id, ids))) == 50


@pytest.mark.parametrize(
    "last",
    [
        "0",
        "true",
        "-1",
        "1.0",
        "1e999",
        "NaN",
        "null",
        "[1]",
        "9" * 9,
        "9" * 40,
        '"é\\ud83d\\ude42"',
        '"\\ud83d"',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_values_are_unchanged(last, encoding):
    body = f'{{"prompt": 1, "prompt": [{IDS}, {last}]}}'.encode(encoding)
    assert repr(parse(body)) == repr(json.loads(body))


def test_a_body_need_not_be_an_object_and_errors_are_the_usual_ones():
    assert parse(f"[{IDS}]".encode()) == json.loads(f"[{IDS}]")
    with pytest.raises(json.JSONDecodeError, match="Expecting"):
        parse(f'{{"prompt": [{IDS}'.encode())
