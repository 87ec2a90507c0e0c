"""What a response holds stays right across evictions."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from support.exactness import TOLERANCE, assert_exact
from support.oracle import oracle_logprobs
from support.tiny import random_tokens

from server.chatting import (
    CACHE,
    LETTERS_ONLY,
    PARAMETERS,
    ROUTES,
    SINK_TOKENS,
    STREAM_LIMIT,
    SYSTEM,
    TOKENIZER,
    TOOLS,
    WINDOW,
    ask,
    events,
    history,
    model,
    result_of,
    tool_round,
    traced_chat,
    usage_of,
)


def in_parallel(*calls):
    """They then share the engine's steps."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_every_route_serves_past_the_trained_length_and_counts_evictions(server, route, stream):
    usage = usage_of(ask(server, route, history(30), max_tokens=3, stream=stream))
    assert usage["prompt"] > 1024 and usage["output"] == 3
    assert usage["kv_pinned_tokens"] >= SINK_TOKENS
    assert usage["kv_evicted_tokens"] == usage["prompt"] + 3 - usage["kv_pinned_tokens"] - WINDOW


@pytest.mark.parametrize("stream", [False, True])
# OpenAI's client calls the completions route deprecated.
@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
def test_the_official_clients_show_the_counts(server, stream):
    messages, common = history(4), {"model": server.model, "stream": stream, "extra_body": {"temperature": 0}}
    options = {"max_tokens": 1, "stream_options": {"include_usage": True} if stream else None}
    chat = server.client.chat.completions.create(messages=messages, **options, **common)
    completion = server.client.completions.create(prompt="x" * 200, **options, **common)
    response = server.client.responses.create(input=messages, max_output_tokens=1, **common)
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    message = client.messages.create(system=SYSTEM, messages=messages[1:], max_tokens=1, **common)
    if stream:
        chat, completion = list(chat)[-1], list(completion)[-1]
        response, message = list(response)[-1].response, list(message)[-2]
    (counts,) = {(r.usage.kv_pinned_tokens, r.usage.kv_evicted_tokens) for r in (chat, response, message)}
    assert min(counts) > len(SYSTEM)
    assert (completion.usage.kv_pinned_tokens, completion.usage.kv_evicted_tokens) == (16, 201 - CACHE)


@pytest.mark.parametrize("stream", [False, True])
def test_the_counts_of_several_prompts_add_up_and_those_of_choices_do_not(server, stream):
    prompts = [random_tokens(length) for length in (5, CACHE, 300)]
    fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    usage = usage_of(
        server.post("/v1/completions", prompt=prompts, n=2, max_tokens=2, ignore_eos=True, **fields)
    )
    assert usage["kv_pinned_tokens"] == 7 + 2 * SINK_TOKENS
    assert usage["kv_evicted_tokens"] == 0 + 2 + (302 - CACHE)


def test_an_omitted_max_tokens_is_the_cache_for_a_pinned_question_and_a_request_may_ask_for_more(server):
    opening = history(0)[:2]

    def output_of(route, max_tokens=None, **fields):
        response = ask(server, route, opening, max_tokens=max_tokens, ignore_eos=True, **fields)
        return usage_of(response)["output"]

    def post(path, **body):
        return server.post(path, **body).json()["usage"]["completion_tokens"]

    lengths = in_parallel(
        lambda: output_of("chat"),
        lambda: output_of("chat", stream=True),
        lambda: output_of("responses"),
        lambda: post("/v1/chat/completions/batch", messages=[opening], ignore_eos=True),
        lambda: post("/inference/v1/generate", token_ids=[5], sampling_params={"ignore_eos": True}),
        lambda: output_of("chat", CACHE + 9),
        lambda: output_of("chat", min_tokens=CACHE + 9),
    )
    assert lengths == [CACHE] * 5 + [CACHE + 9] * 2


def test_stop_strings_streams_and_logprobs_agree_across_evictions(server):
    messages, fields = history(2), {"max_tokens": WINDOW + 40, **LETTERS_ONLY}
    whole = traced_chat(server, messages, **fields)
    text = whole["choices"][0]["message"]["content"]
    assert len(text) == whole["usage"]["completion_tokens"] == WINDOW + 40
    assert_exact(model(), result_of(whole), whole["usage"]["kv_pinned_tokens"], WINDOW)

    stop = text[WINDOW + 10 : WINDOW + 30]
    end = text.index(stop)
    assert end > WINDOW
    stopped, streamed = in_parallel(
        lambda: traced_chat(server, messages, stop=[stop], **fields),
        lambda: ask(server, "chat", messages, stop=[stop], stream=True, **fields),
    )
    (choice,) = stopped["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == (text[:end], stop)
    deltas = [choice["delta"].get("content", "") for event in events(streamed) for choice in event["choices"]]
    assert "".join(deltas) == text[:end]
    for usage in (stopped["usage"], usage_of(streamed)):
        assert usage["completion_tokens"] == end + len(stop)
        assert usage["kv_evicted_tokens"] == usage["total_tokens"] - usage["kv_pinned_tokens"] - WINDOW


def test_seeded_choices_repeat_whether_cached_or_not_and_match_the_oracle(server):
    fields = {
        "n": 3,
        "seed": 7,
        "temperature": 1,
        "max_tokens": 20,
        "ignore_eos": True,
        "cache_salt": "seeds",
    }
    cold, warm = (traced_chat(server, history(6), **fields) for _ in range(2))
    outputs = [result_of(cold, index).output for index in range(3)]
    assert outputs == [result_of(warm, index).output for index in range(3)]
    assert len(set(map(tuple, outputs))) == 3 and cold["usage"]["completion_tokens"] == 60
    for index in range(3):
        assert_exact(model(), result_of(warm, index), warm["usage"]["kv_pinned_tokens"], WINDOW)


def test_requests_with_different_pins_share_a_batch(server):
    pins = [0, 5, 16, 77, 200]
    fields = {"max_tokens": 12, "ignore_eos": True}
    calls = [
        lambda p=p: traced_chat(server, history(7), options={"kv_sink_tokens": p}, **fields) for p in pins
    ]
    for pin, body in zip(pins, in_parallel(*calls), strict=True):
        assert_exact(model(), result_of(body), pin, WINDOW)


def test_a_tool_call_is_whole_when_the_eviction_edge_is_inside_an_earlier_one(server):
    messages = [*history(1), *tool_round("4 bar")]
    tools = [{"type": "function", "function": {**TOOLS[0]["function"], "strict": True}}]
    # Random weights would pad the call with white space for ever.
    brief = {**dict.fromkeys(TOKENIZER.encode(" \t\r\n"), -100), TOKENIZER.eos_token_id: 100}
    body = traced_chat(server, messages, tools=tools, tool_choice=TOOLS[0], max_tokens=100, logit_bias=brief)
    in_view = TOKENIZER.decode(body["prompt_token_ids"][-WINDOW:])
    assert "north" in in_view and "call00000" not in in_view
    (call,) = body["choices"][0]["message"]["tool_calls"]
    pump = json.loads(call["function"]["arguments"])["pump"]
    assert pump in ("north", "south") and body["usage"]["kv_evicted_tokens"] > 0

    # vLLM takes logprobs after the grammar's mask, so compare the one real choice: "n" or "s".
    result = result_of(body)
    index = len(TOKENIZER.encode(TOKENIZER.decode(result.output).split(pump)[0]))
    rows = oracle_logprobs(
        model(), result.prompt + result.output[:index], body["usage"]["kv_pinned_tokens"], WINDOW
    )
    expected = rows[-1, TOKENIZER.encode("ns")].log_softmax(0).max().item()
    assert result.output_logprobs[index] == pytest.approx(expected, abs=TOLERANCE)


def test_structured_output_holds_after_its_opening_is_evicted(server):
    schema = {"type": "array", "items": PARAMETERS, "minItems": 6, "maxItems": 6}
    response_format = {"type": "json_schema", "json_schema": {"name": "pumps", "schema": schema}}
    body = traced_chat(server, history(2), response_format=response_format, max_tokens=400)
    assert body["usage"]["completion_tokens"] > WINDOW
    assert [list(item) for item in json.loads(body["choices"][0]["message"]["content"])] == [["pump"]] * 6


def blocks_held(server):
    return server.metric("vllm_sink_pinned_blocks") + server.metric("vllm_sink_window_blocks")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_disconnect_frees_the_blocks(server, path):
    prompt = {"messages": history(6)} if "chat" in path else {"prompt": "x" * 300}
    body = {"max_tokens": STREAM_LIMIT - 1000, "ignore_eos": True, "stream": True, "n": 2, **prompt}
    generated = server.metric("vllm:generation_tokens_total")
    with server.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        for _ in range(12):
            next(lines)
        assert blocks_held(server) > 0
    while blocks_held(server) or server.metric("vllm:num_requests_running"):
        time.sleep(0.1)
        assert server.metric("vllm:generation_tokens_total") < generated + 1000
    assert server.metric("vllm:kv_cache_usage_perc") == 0
