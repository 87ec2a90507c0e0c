"""A turn computes only what is new."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.exactness import assert_exact

from server import templates
from server.chatting import (
    BLOCK_SIZE,
    LETTERS_ONLY,
    NUM_BLOCKS,
    STREAM_LIMIT,
    SYSTEM,
    TASK,
    WINDOW,
    assistant,
    history,
    model,
    result_of,
    tool_round,
    traced_chat,
    user,
)


def num_computed(body):
    return body["usage"]["prompt_tokens"] - body["usage"]["prompt_tokens_details"]["cached_tokens"]


def num_new(body, earlier):
    """The prompt's tokens from where it first differs from an earlier prompt and its reply."""
    prompt = body["prompt_token_ids"]
    pairs = zip(prompt, result_of(earlier).token_ids, strict=False)
    return len(prompt) - next(
        (i for i, (a, b) in enumerate(pairs) if a != b), earlier["usage"]["total_tokens"]
    )


def assert_reused(body, earlier):
    assert num_computed(body) <= num_new(body, earlier) + 2 * BLOCK_SIZE


def assert_correct(body):
    assert_exact(model(), result_of(body), body["usage"]["kv_pinned_tokens"], WINDOW)


def converse(server, name):
    messages, earlier = [{"role": "system", "content": SYSTEM}], None
    for turn in range(50):
        messages.append(user(f"{name}, turn {turn}."))
        max_tokens = WINDOW + 20 if turn % 25 == 5 else 1 + turn % 3
        body = traced_chat(server, messages, max_tokens=max_tokens, **LETTERS_ONLY)
        if earlier:
            assert (
                body["prompt_token_ids"][: earlier["usage"]["total_tokens"]] == result_of(earlier).token_ids
            )
            assert_reused(body, earlier)
        messages.append(assistant(body["choices"][0]["message"]["content"]))
        earlier = body
    return earlier


def test_fifty_turns_compute_only_what_is_new(server):
    last = converse(server, "Alone")
    assert last["usage"]["kv_evicted_tokens"] > 15 * WINDOW
    assert_correct(last)


@contextlib.contextmanager
def endless_stream(server):
    body = {"prompt": "Go on", "max_tokens": STREAM_LIMIT - 5, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200
        yield
        assert server.metric("vllm:num_requests_running") >= 1


@pytest.mark.slow
def test_so_do_eight_interleaved_chats_beside_an_endless_stream(server):
    with endless_stream(server), ThreadPoolExecutor(8) as pool:
        lasts = list(pool.map(lambda index: converse(server, f"Chat {index}"), range(8)))
    assert sum(last["usage"]["total_tokens"] for last in lasts) > 1.5 * NUM_BLOCKS * BLOCK_SIZE
    assert_correct(lasts[0])


@pytest.mark.parametrize("reply_length", [40, pytest.param(WINDOW + 300, marks=pytest.mark.slow)])
def test_regenerating_a_reply_is_cheap(server, reply_length):
    messages = history(10, newest=f"Say {reply_length} letters.")
    first = traced_chat(server, messages, max_tokens=reply_length, **LETTERS_ONLY)
    again = traced_chat(server, messages, max_tokens=3, **LETTERS_ONLY)
    assert num_computed(again) <= BLOCK_SIZE
    assert result_of(again).output == result_of(first).output[:3]
    assert_correct(again)


@pytest.mark.parametrize("num_rounds", [1, 6])
def test_dropping_the_reasoning_of_a_tool_loop_recomputes_only_that_loop(server, num_rounds):
    def send(messages):
        return traced_chat(server, messages, chat_template=templates.REASONING_OF_LAST_LOOP)

    messages = history(10, newest=f"Look {num_rounds} times.")
    earlier = send(messages)
    for index in range(num_rounds):
        messages += tool_round(f"{index} bar", reasoning="I should read the gauge once more. " * 2)
        body = send(messages)
        assert_reused(body, earlier)
        earlier = body
    body = send([*messages, assistant("Fine."), user("Thanks.")])
    assert num_new(body, earlier) > num_rounds * 30
    assert_reused(body, earlier)
    assert_correct(body)


@pytest.mark.parametrize("index", [0, 1, 12, -3])
def test_editing_an_old_turn_stays_correct(server, index):
    messages = history(12, newest=f"Edit {index}?")
    traced_chat(server, messages, options={"kv_pin": "task"})
    messages[index] = {**messages[index], "content": TASK.upper()}
    assert_correct(traced_chat(server, messages, max_tokens=3, options={"kv_pin": "task"}))


def test_a_cache_salt_keeps_tenants_apart(server):
    def num_cached(salt):
        return result_of(traced_chat(server, history(8), cache_salt=salt)).num_cached_tokens

    assert (num_cached("first tenant"), num_cached("second tenant")) == (0, 0)
    assert num_cached("first tenant") > 4 * WINDOW
