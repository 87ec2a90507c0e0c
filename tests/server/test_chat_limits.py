import re

import pytest
from support.exactness import assert_exact
from support.tiny import random_tokens

from server.chatting import (
    CACHE,
    CEILING,
    CHAT_ROUTES,
    LENGTH_ERROR,
    ROUTES,
    SINK_TOKENS,
    STREAM_LIMIT,
    SYSTEM,
    TOKENIZER,
    WINDOW,
    ask,
    assistant,
    error_of,
    history,
    model,
    pinned_text,
    result_of,
    tool_round,
    traced_chat,
    usage_of,
    user,
)

BAD_OPTIONS = [
    {"kv_sink_tokens": -1},
    {"kv_sink_tokens": "32"},
    {"kv_sink_tokens": 1.5},
    {"kv_sink_tokens": True},
    {"kv_sink_tokens": [32]},
    {"kv_sink_tokens": CEILING + WINDOW + 1},
    {"kv_sink_tokens": 10**30},
    {"kv_pin": "everything"},
    {"kv_pin": ["system"]},
    {"kv_overflow": 1},
    {"kv_sink_token": 32},
    {"kv_sinks": 32},
    {"sink_tokens": 32},
    {"KV-PIN": "task"},
    {"kv_pinned_tokens": 32},
    {"kv_overflw": "all"},
    {"kv_window": 32},
]
# Longer than the window, shorter than the window and the system prompt together.
UNSEEN = "ALARM " + "." * WINDOW


def refusals(server, reason):
    return server.metric("vllm_sink_refused_requests_total", reason=reason)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_option_gets_a_400_that_names_it(server, route, stream):
    before = refusals(server, "bad_argument")
    for options in BAD_OPTIONS:
        assert next(iter(options)) in error_of(ask(server, route, history(0), options=options, stream=stream))
    assert "inside vllm_xargs" in error_of(ask(server, route, history(0), kv_pin="task", stream=stream))
    assert refusals(server, "bad_argument") == before + len(BAD_OPTIONS) + 1
    assert ask(server, route, history(0), options={"kv_of_another_plugin": 1}).status_code == 200


def test_a_plain_prompt_has_no_system_prompt_to_pin(server):
    assert "kv_sink_tokens" in error_of(ask(server, "completions", history(0), options={"kv_pin": "system"}))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_above_the_stream_limit_gets_a_400(server, route, stream):
    messages, before = history(0, newest="x" * STREAM_LIMIT), refusals(server, "stream_limit")
    error = error_of(ask(server, route, messages, options={"kv_overflow": "all"}, stream=stream))
    assert error.startswith(f"{LENGTH_ERROR}{STREAM_LIMIT} ") and "--kv-stream-limit" in error
    assert error.count("context_length_exceeded") == 1
    assert refusals(server, "stream_limit") == before + 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("max_tokens", [300, 10**12])
def test_a_large_max_tokens_is_a_cap_and_not_a_need(server, route, max_tokens):
    def send(length, max_tokens):
        messages, options = history(0, newest="x" * length), {"kv_overflow": "all"}
        return ask(server, route, messages, max_tokens=max_tokens, options=options, ignore_eos=True)

    response = send(STREAM_LIMIT - 2 - usage_of(send(0, 1))["prompt"], max_tokens)
    assert (usage_of(response)["prompt"], usage_of(response)["output"]) == (STREAM_LIMIT - 2, 2)
    assert re.search('reason":"(length|max_tokens|max_output_tokens)"', response.text)


def test_min_tokens_is_a_need(server):
    fields = {"max_tokens": STREAM_LIMIT, "min_tokens": STREAM_LIMIT - 10}
    assert "--kv-stream-limit" in error_of(ask(server, "chat", history(0), **fields))


def test_a_request_may_end_exactly_at_the_stream_limit(server):
    prompt = random_tokens(STREAM_LIMIT - 2)
    usage = usage_of(server.post("/v1/completions", prompt=prompt, max_tokens=2, ignore_eos=True))
    assert usage["total_tokens"] == STREAM_LIMIT


def test_the_token_route_is_checked_before_it_streams(server):
    def generate(**params):
        body = {"token_ids": random_tokens(2 * CACHE), "stream": True, "sampling_params": params}
        return server.post("/inference/v1/generate", **body)

    assert "kv_sink_tokens" in error_of(generate(extra_args={"kv_sink_tokens": -1}))
    assert "--kv-stream-limit" in error_of(generate(max_tokens=STREAM_LIMIT, min_tokens=STREAM_LIMIT))
    assert "--kv-overflow" in error_of(generate(extra_args={"kv_overflow": "none"}))


@pytest.mark.parametrize("route", CHAT_ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_newest_message_that_the_model_cannot_see_whole_is_refused(server, route, stream):
    messages = history(1, newest=UNSEEN)
    before = refusals(server, "overflow")
    error = error_of(ask(server, route, messages, stream=stream))
    assert error.startswith(LENGTH_ERROR) and "newest message" in error and "--kv-overflow" in error
    assert refusals(server, "overflow") == before + 1
    assert ask(server, route, messages, options={"kv_overflow": "all"}).status_code == 200
    assert ask(server, route, [*messages, assistant("Seen."), user("Good.")]).status_code == 200


def test_a_newest_message_is_served_exactly_while_it_is_in_view(server):
    """The message's header and the end of the message before it count as part of it."""
    framing = len(TOKENIZER.encode("<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"))
    body = traced_chat(server, history(3, newest="x" * (WINDOW - framing)))
    assert TOKENIZER.decode(body["prompt_token_ids"][-WINDOW:]).startswith("<|im_end|>\n<|im_start|>user\nx")
    error = error_of(ask(server, "chat", history(3, newest="x" * (WINDOW - framing + 1))))
    assert re.findall(r"\d+", error) == [str(WINDOW), str(WINDOW + 1)]
    assert "context_length_exceeded" in error and "prompt is too long" in error


@pytest.mark.parametrize(
    ("tail", "fields", "status"),
    [
        (tool_round("x" * 20), {}, 200),
        (tool_round(UNSEEN), {}, 400),
        (tool_round("x" * 20, "y" * 20), {}, 400),
        ([*tool_round(UNSEEN), user("Well?")], {}, 400),
        ([*tool_round(UNSEEN), *tool_round("fine")], {}, 200),
        ([user(UNSEEN), user("Any alarms?")], {}, 400),
        ([{"role": "system", "content": UNSEEN}, user("Any alarms?")], {}, 400),
        ([*tool_round(UNSEEN), user("Note."), user("Note.")], {}, 400),
        ([user(UNSEEN), {"role": "system", "content": "Be brief."}], {}, 400),
        ([user(UNSEEN), assistant("{")], {"continue_final_message": True}, 400),
        ([user("Go on."), assistant("z" * 300)], {"continue_final_message": True}, 200),
    ],
)
def test_what_counts_as_the_newest_message(server, tail, fields, status):
    response = ask(server, "chat", [*history(1), *tail], add_generation_prompt=not fields, **fields)
    assert response.status_code == status, response.text


def test_a_first_message_longer_than_the_window_is_served_if_pinned(server):
    messages = [{"role": "system", "content": SYSTEM}, user(UNSEEN)]
    assert "newest message" in error_of(ask(server, "chat", messages, options={"kv_pin": "system"}))
    for options in (None, {"kv_pin": "task"}):
        assert usage_of(ask(server, "chat", messages, options=options))["kv_evicted_tokens"] == 0


@pytest.mark.parametrize("route", ROUTES)
def test_overflow_none_gives_the_stock_length_error(server, route):
    options = {"kv_overflow": "none", "kv_pin": "none"}
    assert error_of(ask(server, route, history(3), options=options)).startswith(f"{LENGTH_ERROR}{CACHE} ")
    assert ask(server, route, history(0, system="Hi")[:2], options=options).status_code == 200


def test_the_reported_context_is_the_cache(server):
    (card,) = server.client.models.list().data
    assert (card.max_model_len, card.kv_stream_limit) == (CACHE, STREAM_LIMIT)
    assert (card.kv_window, card.kv_max_sink_tokens) == (WINDOW, CEILING)
    assert server.post("/tokenize", prompt="Hi").json()["max_model_len"] == CACHE


def test_counting_tokens_is_never_refused_for_overflow(server):
    messages = history(0, newest=UNSEEN)
    counted = server.post("/v1/messages/count_tokens", system=SYSTEM, messages=messages[1:]).json()
    assert counted["input_tokens"] == server.post("/tokenize", messages=messages).json()["count"] > CACHE


def test_truncating_a_chat_spares_its_pin_and_counts_what_it_cut(server):
    whole, num_kept = traced_chat(server, history(5)), 150
    body = traced_chat(server, history(5), truncate_prompt_tokens=num_kept)
    assert body["usage"]["kv_evicted_tokens"] == whole["usage"]["prompt_tokens"] - num_kept
    assert body["usage"]["kv_first_visible_message"] == len(history(5)) - 1
    pin = whole["usage"]["kv_pinned_tokens"]
    assert pinned_text(body) == pinned_text(whole) and body["usage"]["prompt_tokens"] == num_kept
    assert body["prompt_token_ids"][pin:] == whole["prompt_token_ids"][pin - num_kept :]
    assert_exact(model(), result_of(body), pin, WINDOW)


@pytest.mark.parametrize(
    ("route", "field"), [("chat", {"truncate_prompt_tokens": -1}), ("responses", {"truncation": "auto"})]
)
def test_automatic_truncation_leaves_a_chats_history_to_the_window(server, route, field):
    for options in (None, {"kv_overflow": "none"}):
        usage, whole = (
            usage_of(ask(server, route, history(9), **fields))
            for fields in ({"options": options, **field}, {})
        )
        assert all(usage[name] == whole[name] for name in ("prompt", "kv_pinned_tokens", "kv_evicted_tokens"))
    assert "newest message" in error_of(ask(server, route, history(1, newest=UNSEEN), **field))


def test_truncation_disabled_refuses_overflow_only_where_the_client_says_so(server):
    assert usage_of(ask(server, "responses", history(3)))["kv_evicted_tokens"] > 0
    assert "context_length_exceeded" in error_of(ask(server, "responses", history(3), truncation="disabled"))
    assert ask(server, "responses", history(0), truncation="disabled").status_code == 200


def test_truncation_that_would_cut_the_pin_is_refused(server):
    assert "pin" in error_of(ask(server, "chat", history(3), truncate_prompt_tokens=30))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": -1}, lambda text: text[:SINK_TOKENS] + text[1 - WINDOW :]),
        ({"truncate_prompt_tokens": -1, "truncation_side": "right"}, lambda text: text[: CACHE - 1]),
        ({"truncate_prompt_tokens": 50}, lambda text: text[-50:]),
    ],
)
def test_truncating_a_plain_prompt(server, fields, kept):
    text = " ".join(map(str, range(200)))
    body = server.post("/v1/completions", prompt=text, max_tokens=0, echo=True, **fields).json()
    assert body["choices"][0]["text"] == kept(text)
    if fields == {"truncate_prompt_tokens": -1}:
        assert body["usage"]["kv_evicted_tokens"] == len(text) - len(kept(text))
