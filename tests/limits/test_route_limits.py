"""Oversized requests on each route of a real server with the default stream limit."""

import json
from functools import partial

import pytest
from support.server import serve
from support.tiny import byte_tokenizer, random_tokens, tiny_model

from vllm_sink.server.limits.sizes import MIB

CACHE = 112
HI = {"role": "user", "content": "Hi"}
JSON = {"content-type": "application/json"}
CHAT_ROUTES = {
    "/v1/chat/completions": "messages",
    "/v1/chat/completions/render": "messages",
    "/v1/responses": "input",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "messages",
    "/tokenize": "messages",
    "/invocations": "messages",
}


@pytest.fixture(scope="module")
def server():
    policy = ["--kv-policy", "sink", "--kv-window", CACHE - 16]
    with serve(tiny_model(), *policy, "--enable-scale-out", "--max-logprobs", -1) as running:
        yield running


@pytest.fixture
def refusal(server):
    """The message of the response that a function gets, which must count as one refusal."""

    def message_of(send, status=400, reason="too_large"):
        before = server.metric("vllm_sink_refused_requests_total", reason=reason)
        response = send()
        assert response.status_code == status, response.text[:500]
        assert server.metric("vllm_sink_refused_requests_total", reason=reason) == before + 1
        return response.json()["error"]["message"]

    return message_of


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_huge_body(server, refusal, is_chunked):
    chunks = [b'{"prompt": "', *[b"a" * MIB] * 65, b'"}']
    content = iter(chunks) if is_chunked else b"".join(chunks)
    message = refusal(lambda: server.http.post("/v1/completions", content=content, headers=JSON), 413)
    assert "more than 67108864 bytes" in message


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_too_many_messages(server, refusal, route):
    body = b'{"%b": [%b{}]}' % (CHAT_ROUTES[route].encode(), b"{}," * 2**18)
    message = refusal(lambda: server.http.post(route, content=body, headers=JSON), 413)
    assert "more than 262144 JSON objects" in message


@pytest.mark.parametrize(
    ("item", "limit", "unit"), [(b"[]", 2**18, "arrays"), (b'""', 2**21, "strings"), (b"7", 2**23, "values")]
)
def test_too_many_other_values(server, refusal, item, limit, unit):
    body = b'{"tokens": [%b7]}' % ((item + b",") * (limit + 1))
    message = refusal(lambda: server.http.post("/detokenize", content=body, headers=JSON), 413)
    assert f"more than {limit} JSON {unit}" in message


def test_json_inside_a_text_is_only_text(server):
    text = json.dumps([{}] * (2**18 + 1), separators=(",", ":"))
    assert server.post("/tokenize", prompt="Hi", unused=text).json()["count"] == 2


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_a_message_of_endless_digits(server, refusal, route):
    body = {CHAT_ROUTES[route]: [{"role": "user", "content": "7" * 5 * MIB}], "max_tokens": 1}
    assert "run of more than 4194304 bytes" in refusal(lambda: server.post(route, **body))


@pytest.mark.parametrize("truncation", [None, -1, 50])
def test_a_prompt_of_endless_digits(server, refusal, truncation):
    body = {"prompt": "7" * 5 * MIB, "truncate_prompt_tokens": truncation}
    assert "run of more than 4194304 bytes" in refusal(lambda: server.post("/v1/completions", **body))


LONG = random_tokens(40_000)
GENERATE = "/inference/v1/generate"
TOTAL, LOGPROBS = "33554432 tokens in all", "1048576 prompt logprobs"
OVERSIZED = {
    "n": ("/v1/completions", {"prompt": LONG, "n": 1024}, TOTAL),
    "n, streamed": ("/v1/completions", {"prompt": LONG, "n": 1024, "stream": True}, TOTAL),
    "n of each prompt": ("/v1/completions", {"prompt": [LONG] * 4, "n": 256}, TOTAL),
    "beams": ("/v1/completions", {"prompt": LONG, "n": 1024, "use_beam_search": True}, TOTAL),
    "n of a chat": (
        "/v1/chat/completions",
        {"messages": [HI] * 3000, "n": 2048, "vllm_xargs": {"kv_overflow": "all"}},
        TOTAL,
    ),
    "n of a grammar": (
        "/v1/completions",
        {"prompt": "Hi", "n": 1024, "structured_outputs": {"choice": ["a" * 200_000]}},
        TOTAL,
    ),
    "sequences": ("/v1/completions", {"prompt": ["Hi"] * 65, "n": 1024}, "65536 sequences"),
    "echo": ("/v1/completions", {"prompt": LONG * 2, "echo": True, "logprobs": 20}, LOGPROBS),
    "logprobs of each prompt": ("/v1/completions", {"prompt": [LONG] * 2, "prompt_logprobs": 20}, LOGPROBS),
    "logprobs of each copy": ("/v1/completions", {"prompt": LONG, "n": 2, "prompt_logprobs": 20}, LOGPROBS),
    "all logprobs": ("/v1/completions", {"prompt": LONG, "prompt_logprobs": -1}, LOGPROBS),
    "logprobs of tokens": (
        GENERATE,
        {"token_ids": LONG, "sampling_params": {"prompt_logprobs": 99}},
        LOGPROBS,
    ),
    "output logprobs": (
        "/v1/completions",
        {"prompt": "Hi", "logprobs": 20, "min_tokens": 10**5, "max_tokens": 10**5},
        "49932 output tokens",
    ),
    "bad words": ("/v1/completions", {"prompt": "Hi", "bad_words": ["a" * 2**16, "b"]}, "65536 characters"),
    "stop": (GENERATE, {"token_ids": [7], "sampling_params": {"stop": "a" * 2**17}}, "65536 characters"),
    "tools": ("/v1/chat/completions", {"messages": [HI], "tools": [{}] * 16385}, "16384 entries"),
    "items": ("/v1/responses", {"input": [{}] * 65537}, "65536 entries"),
    "batch": ("/v1/chat/completions/batch", {"messages": [[]] * 65537}, "65536 entries"),
    "scoring": (
        "/generative_scoring",
        {"query": LONG, "items": [[7]] * 1024, "label_token_ids": [7]},
        TOTAL,
    ),
    "questions": ("/v1/decisions", {"input": "a" * MIB, "questions": [{}] * 33}, "33554432 in all"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_oversized_request_names_its_limit_and_reaches_no_engine(server, refusal, name):
    route, body, limit = OVERSIZED[name]
    assert limit in refusal(lambda: server.post(route, **body))
    assert server.metric("vllm:num_requests_running") == server.metric("vllm:num_requests_waiting") == 0


def test_a_route_that_tokenises_by_itself_has_the_limit_of_a_whole_text(server, refusal):
    body = {"input": "the cat " * (MIB + 1), "questions": [{}]}
    message = refusal(lambda: server.post("/v1/decisions", **body), reason="stream_limit")
    assert "more than 8388608 bytes of text" in message


def test_texts_to_score_are_tokenised_under_the_limits(server, refusal):
    def score(query, items):
        return server.post("/generative_scoring", query=query, items=items, label_token_ids=[7, 8])

    query, items, encode = "the cat " * 40, ["sat", "on the mat"], byte_tokenizer().encode
    from_text, from_ids = score(query, items).json(), score(encode(query), list(map(encode, items))).json()
    assert [item["score"] for item in from_text["data"]] == pytest.approx(
        [item["score"] for item in from_ids["data"]], abs=1e-4
    )
    assert from_text["usage"]["prompt_tokens"] == 2 * len(query) + len("".join(items))
    for endless in (("7" * 5 * MIB, items), (query, ["7" * 5 * MIB])):
        assert "run of more than 4194304 bytes" in refusal(partial(score, *endless))


def test_a_large_body_is_validated_up_to_its_first_error(server):
    def num_errors(num_messages):
        response = server.post("/v1/chat/completions", messages=[{}] * num_messages)
        assert response.status_code == 400
        return int(response.json()["error"]["message"].split()[0])

    for_one = num_errors(1)
    assert (num_errors(20_000), num_errors(2)) == (for_one, 2 * for_one)
    assert server.http.get("/openapi.json").is_success


def test_long_prompts_may_be_sampled_several_times(server):
    # Together these pass the limit, and they share a connection.
    for _ in range(5):
        response = server.post("/v1/completions", prompt=LONG * 25, n=8, max_tokens=1)
        assert len(response.json()["choices"]) == 8
