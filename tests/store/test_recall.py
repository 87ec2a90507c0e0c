"""Recall reaches the items of a stored chat that a turn does not load."""

import pytest
from server.chatting import assistant, response_items, tool_round, user

from store.storing import serve_store, turn

FILLER = [message for day in range(25) for message in (user(f"Nice day {day}."), assistant("Mild. " * 8))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('recall') / 'chats.db'}"
    with serve_store(url, "--kv-window", 400, "--kv-recall-tokens", 220) as running:
        yield running


def recalled(response):
    prompt = response["input_messages"][0]["message"]
    logprobs = [entry["logprob"] for entry in response["output"][0]["content"][0]["logprobs"]]
    return response["usage"]["kv_recalled_messages"], prompt[prompt.rindex("[Quotes") :], logprobs


def test_a_stored_chat_recalls_what_a_resent_one_does(server):
    facts = [user("My order is 48213."), *tool_round("Valve 7 leaks."), assistant("Noted.")]
    sent, previous = [], None
    for new, wanted in [
        ([user("Hi."), assistant("Hi."), *facts, *FILLER, user("My order?")], "48213"),
        ([*FILLER, user("Which valve?")], "Valve 7"),
        ([user("The pin is 1234."), assistant("Noted."), *FILLER, user("The pin?")], "1234"),
        ([user("And the order?")], "48213"),
        ([user("The pin again?")], "1234"),
    ]:
        sent += response_items(new)
        previous = turn(server, response_items(new), previous, instructions="Be brief.")
        resent = turn(server, sent, instructions="Be brief.", store=False)
        (positions, note, logprobs), expected = recalled(previous), recalled(resent)
        assert (positions, note) == expected[:2] and logprobs == pytest.approx(expected[2], abs=1e-4)
        assert wanted in note and any(wanted in str(sent[position]) for position in positions)
        sent += previous["output"]
    # The fact itself was not loaded.
    assert previous["input_messages"][0]["message"].count("pin is 1234") == 1
