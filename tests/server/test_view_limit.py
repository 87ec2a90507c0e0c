"""A chat goes on past the stream limit."""

import pytest
from support.exactness import assert_exact
from support.server import serve

from server import templates
from server.chatting import (
    CEILING,
    CHAT_ROUTES,
    STREAM_LIMIT,
    TOKENIZER,
    WINDOW,
    ask,
    assistant,
    error_of,
    history,
    model,
    result_of,
    tool_round,
    traced_chat,
    usage_of,
    user,
)
from vllm_sink.server.view.history import roundest


def test_the_roundest_number_of_a_range():
    for low in range(1, 70):
        for high in range(low, 70):
            assert roundest(low, high) == max(range(low, high + 1), key=lambda number: number & -number)


@pytest.mark.parametrize("options", [None, {"kv_pin": "system"}, {"kv_sink_tokens": 300}])
def test_a_chat_past_the_limit_has_the_logprobs_of_the_whole(server, options):
    messages = history(130)
    whole = server.post("/tokenize", messages=messages).json()["tokens"]
    body = traced_chat(server, messages, max_tokens=3, options=options)
    usage, result = body["usage"], result_of(body)
    assert usage["prompt_tokens"] < STREAM_LIMIT < len(whole)
    assert usage["kv_evicted_tokens"] == len(whole) + 3 - usage["kv_pinned_tokens"] - WINDOW
    result.prompt = whole
    assert_exact(model(), result, usage["kv_pinned_tokens"], WINDOW)


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_every_route_takes_an_agent_at_ten_times_the_limit(server, route):
    steps = [message for step in range(420) for message in tool_round(f"{step:.<20}")]
    usage = usage_of(ask(server, route, [*history(0)[:2], *steps]))
    assert usage["kv_evicted_tokens"] > 10 * STREAM_LIMIT and usage["kv_first_visible_message"] >= 839


@pytest.mark.slow
def test_a_chat_ten_times_the_limit_has_the_logprobs_of_a_wider_server(server):
    flags = ["--kv-policy", "sink", "--kv-window", WINDOW, "--kv-max-sink-tokens", CEILING]
    chats = [history(1400), [*history(1400, newest="Now pump 5."), *tool_round("4 bar") * 500]]
    with serve(model(), *flags, "--enable-prompt-tokens-details") as wide:
        for messages in chats:
            cut, whole = (traced_chat(each, messages, max_tokens=5) for each in (server, wide))
            assert cut["usage"]["prompt_tokens"] < STREAM_LIMIT < whole["usage"]["prompt_tokens"] / 10
            assert result_of(cut).output == result_of(whole).output
            assert result_of(cut).output_logprobs == pytest.approx(result_of(whole).output_logprobs, abs=1e-4)
            assert all(cut["usage"][name] == whole["usage"][name] for name in cut["usage"] if "kv_" in name)


def test_the_cut_moves_seldom(server):
    messages, starts = history(0), []
    for turn in range(60):
        messages += [assistant(f"{turn:.<900}"), user("On.")]
        body = traced_chat(server, messages, chat_template=templates.PLAIN)
        start = TOKENIZER.decode(body["prompt_token_ids"][:300])
        is_cold = body["usage"]["prompt_tokens"] - result_of(body).num_cached_tokens > 1000
        assert is_cold <= (starts[-1:] != [start])
        starts.append(start)
    assert 9 <= len(set(starts)) <= 20


def test_no_cut_is_made_that_could_change_what_was_asked_for(server):
    assert "--kv-stream-limit" in error_of(ask(server, "chat", history(130), prompt_logprobs=0))
    # The horizon reaches into a reply that the limit cannot hold.
    messages = [*history(3), assistant("x" * STREAM_LIMIT), user("Well?")]
    assert "--kv-stream-limit" in error_of(ask(server, "chat", messages))
