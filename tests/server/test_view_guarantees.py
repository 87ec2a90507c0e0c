"""Any chat, on any kind of template, gets its guarantees or a length error."""

import pytest

from server import templates
from server.chatting import CACHE, TOKENIZER, WINDOW, ask, error_of
from server.random_chats import Shape, check_view, opening_owed, random_chat, whole_in


def outcome(server, template, seed, overflow):
    shape = Shape(WINDOW, lambda length: "x" * length, is_orderly=seed % 3 == 0, is_small=seed % 6 == 0)
    messages, tools = random_chat(seed, shape)
    stock = server.post("/tokenize", messages=messages, tools=tools, chat_template=template)
    fields = {"chat_template": template, "options": {"kv_overflow": overflow}, "return_token_ids": True}
    response = ask(server, "chat", messages, tools=tools, **fields)
    if stock.status_code != 200:
        assert response.status_code in (200, 400), server.log[-3000:]
        return "refused by the template"
    if response.status_code != 200:
        assert "context_length_exceeded" in error_of(response) and not shape.is_small, error_of(response)
        return "refused"
    whole, ids, usage = stock.json()["tokens"], response.json()["prompt_token_ids"], response.json()["usage"]
    pin = usage["kv_pinned_tokens"]
    text, pinned, window = map(TOKENIZER.decode, (whole, ids[:pin], ids[pin:][-WINDOW:]))
    check_view(messages, text, pinned, window, usage["kv_first_visible_message"])
    if shape.is_small:
        assert opening_owed(messages) <= whole_in(pinned)
    if len(whole) <= CACHE:
        assert ids == whole
    num_cut = 0 if ids == whole else max(len(whole) - len(ids), 1)
    assert usage["kv_evicted_tokens"] == num_cut + max(len(ids) + 1 - pin - WINDOW, 0)
    return "whole" if ids == whole else "cut"


@pytest.mark.parametrize("name", templates.HABITS)
@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_chat_gets_its_guarantees_or_a_length_error(server, name, seeds):
    outcomes = set()
    for seed in seeds:
        seed += 600 * templates.HABITS.index(name)
        print("seed", seed)
        outcomes.add(outcome(server, getattr(templates, name), seed, "clip" if seed % 5 == 4 else "history"))
    assert outcomes >= {"whole", "cut"}
