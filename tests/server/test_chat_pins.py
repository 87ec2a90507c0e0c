import json

import pytest
from support.exactness import assert_exact, oracle_error

from server import templates
from server.chatting import (
    CEILING,
    CHAT_ROUTES,
    LENGTH_ERROR,
    NEWEST,
    ROUTES,
    SINK_TOKENS,
    SYSTEM,
    TASK,
    TOOLS,
    WINDOW,
    ask,
    assistant,
    count,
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

SYSTEM_PIN = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n"


@pytest.mark.parametrize("route", CHAT_ROUTES)
@pytest.mark.parametrize(
    ("options", "pinned"),
    [
        (None, count(SYSTEM_PIN + TASK)),
        ({"kv_pin": "system"}, count(SYSTEM_PIN)),
        ({"kv_pin": "task"}, count(SYSTEM_PIN + TASK)),
        ({"kv_pin": "none"}, SINK_TOKENS),
        ({"kv_sink_tokens": 0}, 0),
        ({"kv_sink_tokens": 40}, 40),
        ({"kv_sink_tokens": 40, "kv_pin": "system"}, count(SYSTEM_PIN)),
        ({"kv_sink_tokens": 200, "kv_pin": "system"}, 200),
    ],
)
def test_every_chat_route_pins_what_the_options_say(server, route, options, pinned):
    assert usage_of(ask(server, route, history(4), options=options))["kv_pinned_tokens"] == pinned


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_with_tools_the_task_is_pinned_too(server, route):
    def pinned(options):
        return usage_of(ask(server, route, history(4), tools=TOOLS, options=options))["kv_pinned_tokens"]

    without_task = pinned({"kv_pin": "system"})
    assert without_task > count(SYSTEM_PIN + json.dumps(TOOLS))
    assert pinned(None) == without_task + count(TASK)


def test_a_long_system_prompt_still_counts_after_ten_windows(server):
    results = []
    for code in ("7431", "9028"):
        body = traced_chat(server, history(19, system=f"{'.' * 280} The pass code is {code}."), max_tokens=4)
        assert code in pinned_text(body) and body["usage"]["kv_evicted_tokens"] > 10 * WINDOW
        results.append(result_of(body))
        assert_exact(model(), results[-1], body["usage"]["kv_pinned_tokens"], WINDOW)
        assert oracle_error(model(), results[-1], SINK_TOKENS, WINDOW) > 0.01
    assert results[0].output_logprobs != pytest.approx(results[1].output_logprobs, abs=1e-3)


def pins_of(server, template, conversations, **fields):
    return [
        pinned_text(traced_chat(server, turn, chat_template=template, **fields)) for turn in conversations
    ]


def agent_turns():
    start = history(0)[:2]
    loop = [*start, *tool_round("4 bar", reasoning="Look first."), *tool_round("5 bar", "6 bar")]
    return [start, loop[:4], loop, [*loop, assistant("Fine."), user("Why?")]]


@pytest.mark.parametrize(
    "template", [None, templates.TOOLS_IN_FIRST_USER_MESSAGE, templates.REASONING_OF_LAST_LOOP]
)
def test_an_agents_pin_ends_with_its_task_on_every_turn(server, template):
    (pin,) = set(pins_of(server, template, agent_turns(), tools=TOOLS, options={"kv_overflow": "all"}))
    assert SYSTEM in pin and pin.endswith(TASK)
    assert ('"gauge"' in pin) == (template != templates.REASONING_OF_LAST_LOOP)


def test_tools_in_the_first_user_message_are_pinned_without_it(server):
    template, options = templates.TOOLS_IN_FIRST_USER_MESSAGE, {"kv_pin": "system"}
    (pin,) = set(pins_of(server, template, [history(0), history(3)], tools=TOOLS, options=options))
    assert SYSTEM in pin and '"gauge"' in pin and pin.endswith("}]\n")


def test_a_system_prompt_inside_the_first_user_message_is_pinned(server):
    conversations, options = [history(0)[:2], history(3)], {"kv_pin": "system"}
    pins = pins_of(server, templates.SYSTEM_IN_FIRST_USER_MESSAGE, conversations, options=options)
    assert set(pins) == {f"<|im_start|>user\n{SYSTEM}\n\n"}


def test_a_date_that_changes_does_not_cut_the_pin_short(server):
    (pin,) = pins_of(server, templates.DATED, [history(3)])
    assert "Today is" in pin and pin.endswith(SYSTEM_PIN + TASK)


def test_a_system_prompt_at_the_last_user_message_is_pinned_only_while_it_stands_still(server):
    conversations = [agent_turns()[2], history(3, newest="Well?")]
    template, options = templates.SYSTEM_AT_LAST_USER_MESSAGE, {"kv_pin": "system"}
    looping, chatting = pins_of(server, template, conversations, options=options)
    assert looping == f"<|im_start|>user\n{SYSTEM}\n"
    assert count(chatting) == SINK_TOKENS


@pytest.mark.parametrize("tail", [[user("w" * 30)], [user("Go."), *tool_round("4 bar")]])
def test_a_system_prompt_that_cannot_be_pinned_must_be_in_the_window(server, tail):
    messages = [*history(3)[:-1], *tail]
    assert ask(server, "chat", messages).status_code == 200
    fields = {"chat_template": templates.SYSTEM_AT_LAST_USER_MESSAGE, "options": {"kv_pin": "system"}}
    assert "kv_overflow" in error_of(ask(server, "chat", messages, **fields))


def test_a_pin_that_cannot_be_found_is_never_lost_in_silence(server):
    def send(messages, **options):
        return ask(server, "chat", messages, chat_template=templates.QUESTIONS_ONLY, options=options)

    assert send([user(TASK)]).status_code == 200
    assert "kv_sink_tokens" in error_of(send(history(3)))
    assert usage_of(send(history(3), kv_sink_tokens=80, kv_overflow="all"))["kv_pinned_tokens"] == 80


def test_content_parts_and_several_system_messages_are_pinned(server):
    messages = history(3)
    messages[1] = user([{"type": "text", "text": TASK}])
    messages.insert(1, {"role": "system", "content": [{"type": "text", "text": "Be brief."}]})
    pin = pinned_text(traced_chat(server, messages, options={"kv_pin": "task"}))
    assert SYSTEM in pin and "Be brief." in pin and TASK in pin and "assistant" not in pin


def test_a_batch_gives_each_chat_its_own_pin(server):
    chats = [history(3), history(3, system=SYSTEM * 2)]
    fields = {"temperature": 0, "max_tokens": 2, "logprobs": True}
    batch = server.post("/v1/chat/completions/batch", messages=chats, **fields).json()
    singles = [traced_chat(server, chat, max_tokens=2) for chat in chats]
    for choice, single in zip(batch["choices"], singles, strict=True):
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(result_of(single).output_logprobs, abs=1e-4)
    for field in ("kv_pinned_tokens", "kv_evicted_tokens"):
        assert batch["usage"][field] == sum(single["usage"][field] for single in singles)


def test_a_rendered_chat_carries_its_pin_to_the_token_route(server):
    rendered = server.post("/v1/chat/completions/render", messages=history(3), logprobs=True, temperature=0)
    request = rendered.json()
    assert request["sampling_params"]["max_tokens"] == WINDOW - count(NEWEST)
    request["sampling_params"]["max_tokens"] = 2
    (choice,) = server.http.post("/inference/v1/generate", json=request).json()["choices"]
    expected = result_of(traced_chat(server, history(3), max_tokens=2)).output_logprobs
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == pytest.approx(expected, abs=1e-4)


OVERSIZED = "s" * CEILING


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_pin_above_the_ceiling_is_served_until_it_would_be_cut(server, route, stream):
    messages = history(0, system=OVERSIZED)[:2]
    options = {"kv_sink_tokens": CEILING + 1} if route == "completions" else None
    usage = usage_of(ask(server, route, messages, options=options, stream=stream))
    assert (usage["kv_pinned_tokens"], usage["kv_evicted_tokens"]) == (CEILING, 0)
    too_long = [messages[0], user(TASK + "x" * (CEILING + WINDOW - usage["prompt"]))]
    error = error_of(ask(server, route, too_long, options=options, stream=stream))
    assert error.startswith(f"{LENGTH_ERROR}{CEILING + WINDOW} ") and "--kv-max-sink-tokens" in error


@pytest.mark.parametrize("max_tokens", [None, 32000])
def test_an_answer_stops_before_it_would_cut_the_pin(server, max_tokens):
    body = traced_chat(server, history(0, system=OVERSIZED)[:2], max_tokens=max_tokens, ignore_eos=True)
    assert body["choices"][0]["finish_reason"] == "length"
    assert (body["usage"]["total_tokens"], body["usage"]["kv_evicted_tokens"]) == (CEILING + WINDOW, 0)


def test_beam_search_is_refused_once_it_would_lose_the_pin(server):
    def search(messages, **options):
        return ask(server, "chat", messages, use_beam_search=True, n=2, options=options)

    assert usage_of(search([{"role": "system", "content": SYSTEM}, user("Hi")]))["kv_evicted_tokens"] == 0
    assert "beam search" in error_of(search(history(3)))
    assert usage_of(search(history(3), kv_pin="none"))["kv_pinned_tokens"] == SINK_TOKENS
