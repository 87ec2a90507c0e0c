"""What the model sees of the chats that agents and their frameworks send."""

import json
import re

import pytest
from support.exactness import assert_exact
from support.server import serve

from server import templates
from server.chatting import (
    BLOCK_SIZE,
    CEILING,
    CHAT_ROUTES,
    LENGTH_ERROR,
    NEWEST,
    ROUTES,
    SINK_TOKENS,
    STREAM_LIMIT,
    SYSTEM,
    TOKENIZER,
    TOOLS,
    WINDOW,
    ask,
    assistant,
    count,
    error_of,
    history,
    model,
    pinned_text,
    response_items,
    result_of,
    tool_round,
    traced_chat,
    usage_of,
    user,
)


def system(content):
    return {"role": "system", "content": content}


def loop(num_steps, *after_each):
    return [message for step in range(num_steps) for message in (*tool_round(f"{step} bar"), *after_each)]


def seen(server, messages, template=templates.PLAIN, **fields):
    body = traced_chat(server, messages, chat_template=template, **fields)
    pin = body["usage"]["kv_pinned_tokens"]
    return pinned_text(body) + TOKENIZER.decode(body["prompt_token_ids"][pin:][-WINDOW:])


HEAD, TASK, LOOP = system("HEAD"), user("TASK"), loop(4)
TURNS = [message for turn in range(6) for message in (user(f"Turn {turn}"), assistant("Fine."))]
FINISHED = [user("OLD"), *tool_round("ok"), assistant("DONE")]
DEVELOPER = {"role": "developer", "content": "RULE"}


@pytest.mark.parametrize("template", [templates.PLAIN, templates.GATHERING], ids=["in place", "gathering"])
@pytest.mark.parametrize(
    ("messages", "shown", "hidden"),
    [
        ([user("NOTES"), user("cwd"), TASK, *LOOP], "NOTES TASK", ""),
        ([user("FILES"), assistant("Noted."), TASK, *LOOP], "FILES TASK", ""),
        ([*FINISHED, TASK, *LOOP], "DONE TASK", "OLD"),
        ([*FINISHED, user("TWO"), *LOOP, assistant("Done."), TASK, *LOOP], "TASK", "OLD TWO"),
        ([*FINISHED, TASK, *LOOP, assistant("Done."), user("WHY")], "TASK WHY", "OLD"),
        ([*TURNS, user("T"), assistant("P" * 40), user("YES"), *LOOP], "P" * 40 + " YES", ""),
        ([TASK, assistant("Reading."), *TURNS, user("RESULT")], "TASK RESULT", ""),
        ([TASK, assistant("ok"), DEVELOPER, user("GO"), *LOOP], "TASK RULE GO", ""),
        ([assistant("HELLO"), *TURNS, user("Hi")], "HELLO", ""),
        ([user("x" * CEILING + "PASTE"), assistant("Read."), *TURNS, user("LAST")], "LAST", "PASTE"),
        ([*TURNS, user("LAST"), assistant("x" * 300)], "LAST", ""),
        ([*FINISHED, TASK, *loop(9, user("NOTE"))], "TASK NOTE", "OLD"),
        ([*FINISHED, TASK, *LOOP, user("INSTEAD"), *LOOP], "TASK INSTEAD", "OLD"),
    ],
)
def test_what_stays_in_view(server, template, messages, shown, hidden):
    view = seen(server, [HEAD, *messages], template)
    assert all(text in view for text in ["HEAD", *shown.split()])
    assert not any(text in view for text in hidden.split())


def test_what_led_to_a_task_comes_with_it_up_to_a_quarter_of_the_window(server):
    template = "{% for message in messages %}{{ message.content }}|{% endfor %}"
    exchanges = [
        user("AAAAA"),
        assistant("aaaaa"),
        user("BBBBB"),
        assistant("bbbbb"),
        user("CC"),
        assistant("cc"),
    ]
    messages = [HEAD, *FINISHED, *exchanges, user("YES"), *tool_round("x" * 60), *tool_round("y" * 60)]
    assert pinned_text(traced_chat(server, messages, chat_template=template)) == "HEAD|BBBBB|bbbbb|CC|cc|YES"


def test_a_cut_keeps_the_speakers_alternating_and_the_answer_exact(server):
    messages = [system(SYSTEM), *FINISHED, TASK, *LOOP]
    body = traced_chat(server, messages, chat_template=templates.ALTERNATING, max_tokens=3)
    assert re.findall(r"start\|>(\w+)", pinned_text(body)) == ["system", "user", "assistant", "user"]
    assert_exact(model(), result_of(body), body["usage"]["kv_pinned_tokens"], WINDOW)


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_every_route_cuts_alike_and_counts_it(server, route):
    messages, before = [HEAD, *FINISHED, TASK, *LOOP], server.metric("vllm_sink_cut_requests_total")
    usage = usage_of(ask(server, route, messages))
    assert server.metric("vllm_sink_cut_requests_total") == before + 1
    whole = usage_of(ask(server, route, messages, options={"kv_pin": "system"}))["prompt"]
    assert usage["kv_pinned_tokens"] == count(pinned_text(traced_chat(server, messages)))
    assert usage["prompt"] < whole == usage["kv_evicted_tokens"] + usage["kv_pinned_tokens"] + WINDOW - 1


def test_a_task_that_can_be_neither_pinned_nor_seen_is_refused(server):
    messages = [system("s" * (CEILING - 30)), *FINISHED, user("t" * 25)]
    assert ask(server, "chat", messages).status_code == 200
    error = error_of(ask(server, "chat", [*messages, *LOOP]))
    assert error.startswith(f"{LENGTH_ERROR}{WINDOW} ") and "--kv-max-sink-tokens" in error


def test_an_opening_above_the_ceiling_is_served_while_all_of_it_is_seen(server):
    body = traced_chat(server, [HEAD, user("x" * CEILING)], max_tokens=None, ignore_eos=True)
    assert (body["usage"]["total_tokens"], body["usage"]["kv_evicted_tokens"]) == (CEILING + WINDOW, 0)
    error = error_of(ask(server, "chat", [HEAD, user("x" * (CEILING + WINDOW))]))
    assert error.startswith(f"{LENGTH_ERROR}{CEILING + WINDOW} ")


def is_cold(body, earlier):
    """Whether more was computed than the tokens that the prompt has grown by."""
    usage = body["usage"]
    num_new = max(usage["prompt_tokens"] - earlier["usage"]["prompt_tokens"], 0)
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] > num_new + 2 * BLOCK_SIZE


def cold_steps(server, messages, steps, salt, **fields):
    """Whether each step was cold. A step is the messages that it adds."""
    colds, earlier = [], traced_chat(server, messages, cache_salt=salt, **fields)
    for step in steps:
        messages = [*messages, *step]
        body = traced_chat(server, messages, cache_salt=salt, **fields)
        colds.append(is_cold(body, earlier))
        earlier = body
    return colds


def test_an_agent_has_at_most_one_cold_step_a_task(server):
    lengths = [6, 0, 6, 1, 0, 6, 0, 0]
    tasks = [
        [[assistant("Done."), user(f"Task {number}")], *(tool_round(f"{step}") for step in range(length))]
        for number, length in enumerate(lengths)
    ]
    steps = [step for task in tasks for step in task]
    colds = iter(cold_steps(server, [HEAD, TASK, *LOOP], steps, "agent", chat_template=templates.PLAIN))
    per_task = [sum(next(colds) for _ in task) for task in tasks]
    assert all(num_cold <= (length > 0) for num_cold, length in zip(per_task, lengths, strict=True))


def test_gathered_reminders_are_history(server):
    steps = [message for step in range(40) for message in (*tool_round("ok"), system(f"(R{step}){'x' * 40}"))]
    view = seen(server, [HEAD, TASK, *steps], templates.GATHERING)
    assert "HEAD" in view and "TASK" in view and "(R39)" in view and "(R38)" in view and "(R30)" not in view


@pytest.mark.slow
def test_so_are_those_that_the_anthropic_route_joins():
    flags = ["--kv-policy", "sink", "--kv-window", WINDOW, "--kv-max-sink-tokens", CEILING]
    with serve(model(), *flags, "--chat-template", templates.ONE_SYSTEM_MESSAGE) as server:
        steps = [message for step in range(40) for message in (*tool_round("ok"), system("x" * 40))]
        usage = usage_of(ask(server, "messages", [HEAD, TASK, *steps]))
        joined = usage_of(ask(server, "chat", [system("HEAD" + "x" * 40), TASK, *steps[:2]]))
        short = usage_of(ask(server, "messages", [HEAD, TASK, *steps[:3]]))
    assert 80 < usage["kv_pinned_tokens"] < CEILING and usage["kv_evicted_tokens"] > 40 * 40
    assert (short["prompt"], short["kv_pinned_tokens"]) == (joined["prompt"], joined["kv_pinned_tokens"])


def test_a_gathered_newest_message_needs_the_pin(server):
    messages = [HEAD, *TURNS, system("RETRIEVED" + "x" * 200), user("Which?")]
    assert "RETRIEVED" in seen(server, messages, templates.GATHERING)
    fields = {"chat_template": templates.GATHERING, "options": {"kv_pin": "none"}}
    assert "newest message" in error_of(ask(server, "chat", messages, **fields))


def test_an_answer_without_max_tokens_ends_before_its_question_leaves_the_view(server):
    def answer(**options):
        body = traced_chat(server, history(3), max_tokens=None, ignore_eos=True, options=options)
        assert body["choices"][0]["finish_reason"] == "length"
        return body["usage"]["completion_tokens"]

    assert answer() == WINDOW - count(NEWEST)
    assert answer(kv_overflow="all") == SINK_TOKENS + WINDOW


@pytest.mark.parametrize("route", ROUTES)
def test_under_none_every_answer_ends_before_anything_leaves_the_view(server, route):
    fields = {"options": {"kv_overflow": "none"}, "max_tokens": 500, "ignore_eos": True}
    usage = usage_of(ask(server, route, history(0, system="Hi", newest="x" * 50), **fields))
    assert usage["prompt"] + usage["output"] == usage["kv_pinned_tokens"] + WINDOW
    assert usage["kv_evicted_tokens"] == 0


LONG = "FIRST " + "x" * 900 + " LAST"
CLIP = {"options": {"kv_overflow": "clip"}}


@pytest.mark.parametrize(
    "tail", [tool_round(LONG), [assistant("Yes?"), user([{"type": "text", "text": LONG}])]]
)
def test_clip_keeps_both_ends_and_says_how_much_is_missing(server, tail):
    before = server.metric("vllm_sink_clipped_requests_total")
    template = "{% for message in messages %}{{ message.content }}|{% endfor %}"
    view = seen(server, [HEAD, TASK, *tail], template, **CLIP)
    start, missing, end = re.search(
        r"(FIRST x*)\n\[\.\.\. (\d+) characters removed \.\.\.\]\n(x* LAST)", view
    ).groups()
    assert len(start) + int(missing) + len(end) == len(LONG) and "TASK" in view
    assert server.metric("vllm_sink_clipped_requests_total") == before + 1


def test_clipped_input_stays_clipped_so_that_later_turns_are_warm(server):
    steps = [tool_round(LONG), tool_round("ok"), tool_round(LONG.lower()), tool_round("ok")]
    assert not any(cold_steps(server, [HEAD, TASK], steps, "clip", chat_template=templates.PLAIN, **CLIP))


def test_clip_takes_a_message_above_the_stream_limit_and_counts_it(server):
    usage = usage_of(ask(server, "chat", history(0, newest="x" * 3 * STREAM_LIMIT), **CLIP))
    assert usage["kv_evicted_tokens"] > 3 * STREAM_LIMIT - WINDOW


@pytest.mark.parametrize("route", CHAT_ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_the_client_learns_the_first_message_in_view_by_its_own_list(server, route, stream):
    messages = [HEAD, TASK, *tool_round("a", "b"), assistant("Done."), *TURNS, user("Hi")]
    response = ask(server, route, messages, max_tokens=3, ignore_eos=True, stream=stream)
    usage = usage_of(response)
    sent = json.loads(response.request.content)["input" if route == "responses" else "messages"]
    assert len(response_items(messages)) == len(messages) + 1
    assert sent[usage["kv_first_visible_message"] :] == messages[-5:]
    assert {name: int(value) for name, value in response.headers.items() if name.startswith("x-kv-")} == {
        "x-kv-pinned-tokens": usage["kv_pinned_tokens"],
        "x-kv-evicted-tokens": usage["prompt"] - usage["kv_pinned_tokens"] - WINDOW,
        "x-kv-first-visible-message": usage["kv_first_visible_message"],
    }


def test_a_chat_that_has_lost_nothing_says_so(server):
    before = server.metric("vllm_sink_evicted_context_requests_total")
    response = ask(server, "chat", history(0), tools=TOOLS)
    assert response.headers["x-kv-evicted-tokens"] == response.headers["x-kv-first-visible-message"] == "0"
    assert "x-kv-first-visible-message" not in ask(server, "completions", history(9)).headers
    assert server.metric("vllm_sink_evicted_context_requests_total") == before + 1
