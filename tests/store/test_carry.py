"""A stored chat of any shape is answered as the resent one is, though little of it is loaded."""

import json
import random
from itertools import pairwise

import pytest
from server.chatting import WINDOW, user
from server.random_chats import SYSTEM_ROLES, TOOLS, Shape, random_chat
from server.templates import HABITS

from store.storing import (
    NO_REPLY,
    STREAM_LIMIT,
    TRACED,
    assert_same_answer,
    exchanges,
    ok,
    query,
    resend,
    turn,
)

OPTIONS = [
    {},
    {},
    {},
    {"kv_overflow": "clip"},
    {"kv_pin": "system"},
    {"kv_pin": "auto", "kv_sink_tokens": 300},
]


def as_items(message):
    if message["role"] == "tool":
        call_id = message["tool_call_id"]
        return [{"type": "function_call_output", "call_id": call_id, "output": message["content"]}]
    items = []
    if "reasoning" in message:
        items += [
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": message["reasoning"]}]}
        ]
    if calls := message.get("tool_calls"):
        return items + [
            {"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls
        ]
    content = message["content"]
    content = content if isinstance(content, str) else [{**part, "type": "input_text"} for part in content]
    return [*items, {"role": message["role"], "content": content}]


def long_chat(seed, shape):
    """Random chats end to end. Where the shape allows, their system prompts become reminders."""
    messages, part = [], 0
    while len(messages) < 200:
        more, _ = random_chat(f"{seed}/{(part := part + 1)}", shape)
        if messages and shape.is_orderly:
            more = [message for message in more if message["role"] not in SYSTEM_ROLES]
        messages += (
            more if more[-1]["role"] == "assistant" else [*more, {"role": "assistant", "content": "Ok."}]
        )
    return messages


def compare_turns(server, habit, seed):
    """Gives the id of the last response."""
    rng = random.Random(seed)
    is_orderly = habit in ("ALTERNATING", "ONE_SYSTEM_MESSAGE") or seed % 4 == 3
    messages = long_chat(seed, Shape(WINDOW, lambda length: "x" * length, is_orderly, is_small=seed % 2 == 0))
    fields = {
        "chat_template_kwargs": {"habit": habit},
        "tools": [{"type": "function", **TOOLS[0]["function"]}],
        "vllm_xargs": OPTIONS[seed % len(OPTIONS)],
        "instructions": rng.choice([None, "Be brief."]) if not is_orderly else None,
    }
    items, num_stored, previous = [], 0, None
    for message, following in pairwise(messages):
        items += as_items(message)
        is_due = message["role"] not in ("assistant", *SYSTEM_ROLES) and following["role"] == "assistant"
        if not is_due or rng.random() > 0.15:
            continue
        next_turn = {"input": items[num_stored:], "previous_response_id": previous, **fields}
        resent = server.post("/v1/responses", input=items, store=False, **TRACED, **fields)
        stored = server.post("/v1/responses", store=False, **TRACED, **next_turn)
        assert stored.status_code == resent.status_code, (stored.text, resent.text)
        if resent.status_code != 200:
            assert "context_length_exceeded" in stored.text
            continue
        assert_same_answer(stored.json(), resent.json())
        evicted = [body.json()["usage"]["kv_evicted_tokens"] for body in (stored, resent)]
        # What was left out is counted as it prints once its turn is over, without reasoning.
        assert evicted[0] == pytest.approx(evicted[1], rel=0.15 if "REASONING" in habit else 0.02)
        previous, num_stored = ok(server.post("/v1/responses", **NO_REPLY, **next_turn))["id"], len(items)
    return previous


@pytest.mark.parametrize(
    ("habit", "seeds"),
    [
        *((habit, [0]) for habit in ("PLAIN", "GATHERING", "REASONING_OF_LAST_LOOP")),
        *(pytest.param(habit, range(1, 4), marks=pytest.mark.slow) for habit in HABITS),
        *(pytest.param(habit, range(4, 7), marks=[pytest.mark.slow, pytest.mark.extra]) for habit in HABITS),
    ],
)
def test_a_stored_chat_has_the_pin_and_horizon_of_a_resent_one(server, store_file, habit, seeds):
    for seed in seeds:
        print("seed", seed := seed + 100 * HABITS.index(habit))
        last = compare_turns(server, habit, seed)
        ((carry,),) = query(store_file, "SELECT carry FROM kv_responses WHERE id = ?", last)
        assert json.loads(carry)["num_messages"] > 20


def test_a_long_chat_loads_a_bounded_part_which_moves_seldom(server):
    previous, lengths, num_cold = None, [], 0
    for number in range(40):
        previous = turn(server, [*exchanges(3, 3 * number), user("On.")], previous)
        usage = previous["usage"]
        lengths.append(usage["input_tokens"])
        num_cold += usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] > 400
    drops = sum(after < before for before, after in pairwise(lengths))
    assert usage["kv_evicted_tokens"] > 4 * STREAM_LIMIT and max(lengths) < STREAM_LIMIT
    assert num_cold <= drops <= 10


def test_other_options_bring_back_what_was_left_out(server):
    items = [*exchanges(40), user("On.")]
    first = turn(server, items, **NO_REPLY)
    more = [{"role": "assistant", "content": "Ok."}, user("And now?")]
    for options in ({}, {"kv_sink_tokens": 400}):
        stored = turn(server, more, first, vllm_xargs=options)
        assert_same_answer(stored, resend(server, items + more, vllm_xargs=options))


def test_a_tail_that_another_template_prints_shorter_is_loaded_anew(server):
    def step(number):
        call = {"type": "function_call", "call_id": f"c{number}", "name": "f", "arguments": f'"{"x" * 400}"'}
        return [call, {"type": "function_call_output", "call_id": f"c{number}", "output": str(number)}]

    items = [user("Go."), *(item for number in range(14) for item in step(number))]
    first = turn(server, items, **NO_REPLY, chat_template_kwargs={"habit": "PLAIN"})
    without_calls = {"chat_template_kwargs": {"habit": "TEXT_ONLY"}}
    stored = turn(server, step(14), first, **without_calls)
    assert_same_answer(stored, resend(server, items + step(14), **without_calls))


def test_a_conversation_that_no_turn_has_seen_is_gone_through_in_parts(server):
    items = [{"role": role, "content": str(n)} for n in range(4500) for role in ("user", "assistant")]
    conversation = ok(server.post("/v1/conversations", items=items))["id"]
    stored, resent = turn(server, "Well?", conversation=conversation), resend(server, [*items, user("Well?")])
    assert_same_answer(stored, resent)
    assert stored["usage"]["kv_evicted_tokens"] == resent["usage"]["kv_evicted_tokens"]
