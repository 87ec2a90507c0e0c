"""The eviction counters follow what a chat has forgotten, however its turns are computed."""

import pytest
from support.scheduler import Simulation
from support.tiny import random_tokens
from vllm.v1.request import RequestStatus

from vllm_sink.scheduler import evictions

SINKS, WINDOW, BLOCK = 6, 80, 4
OPENING = random_tokens(50, seed=1000)


def simulate(**options):
    return Simulation(**{"window": WINDOW, "sink_tokens": SINKS, "num_blocks": 2000, **options})


def forgotten(length, pin=SINKS):
    """The tokens and the whole blocks that the last of so many tokens cannot see."""
    tokens = set(range(pin, length - WINDOW))
    blocks = [start for start in range(0, length, BLOCK) if tokens.issuperset(range(start, start + BLOCK))]
    return len(tokens), len(blocks)


def counted(simulation):
    stats = simulation.scheduler.take_sink_stats()
    return stats.evicted_tokens, stats.evicted_blocks


def chat(
    simulation, reply_tokens=9, sent_back=list, before_turn=None, generation_prompt=(), seed=0, turns=25
):
    """The length of the last turn's stream."""
    history = OPENING
    for turn in range(turns):
        history = history + random_tokens(21 + turn % 5, seed + turn)
        prompt = [*history, *generation_prompt]
        if before_turn:
            before_turn(prompt)
        tokens, _ = simulation.complete(prompt, reply_tokens)
        history = history + sent_back(tokens[len(prompt) :])
    return len(tokens)


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="verbatim"),
        pytest.param({"reply_tokens": 1}, id="one-token replies"),
        pytest.param({"reply_tokens": WINDOW + 9}, id="replies longer than the window"),
        pytest.param({"sent_back": lambda reply: [7, *reply]}, id="replies altered"),
        pytest.param({"reply_tokens": 60, "sent_back": lambda reply: reply[-3:]}, id="reasoning dropped"),
        pytest.param({"generation_prompt": [5] * 19}, id="prompt's end rewritten"),
    ],
)
def test_a_chat_counts_what_its_last_turn_has_forgotten(options, is_async):
    simulation = simulate(async_scheduling=is_async)
    assert forgotten(chat(simulation, **options)) == counted(simulation)


def test_regenerated_aborted_and_cold_turns_count_nothing_twice():
    simulation = simulate()

    def before_turn(prompt):
        simulation.complete(prompt, 9)
        aborted = simulation.add(prompt, 9)
        while not aborted.num_output_tokens:
            simulation.step()
        simulation.scheduler.finish_requests(aborted.request_id, RequestStatus.FINISHED_ABORTED)
        assert simulation.scheduler.reset_prefix_cache()

    assert forgotten(chat(simulation, before_turn=before_turn)) == counted(simulation)


def test_chats_with_one_opening_or_the_same_text_each_count():
    simulation = simulate()
    # A 25th turn of the last would be a regenerated reply of the first.
    for seed, turns in [(0, 25), (100, 25), (0, 24)]:
        assert forgotten(chat(simulation, seed=seed, turns=turns)) == counted(simulation)


@pytest.mark.parametrize("pin", [0, SINKS, 41])
def test_a_cold_prompt_counts_what_the_horizon_skips(pin):
    simulation = simulate()
    _, computed = simulation.complete(random_tokens(3000), 5, pin)
    assert computed < 1000
    assert counted(simulation) == forgotten(3005, pin)


def test_choices_share_their_prompt_and_not_their_replies():
    simulation = simulate()
    for _ in range(3):
        simulation.add(random_tokens(200), WINDOW + 30)
    simulation.finish()
    assert counted(simulation)[0] == 200 - SINKS + 3 * 30


def test_a_running_stream_is_counted_and_preemption_adds_nothing():
    simulation, total = simulate(), 0
    request = simulation.add(random_tokens(10), 400)
    for length in (150, 300):
        while request.num_tokens < length:
            simulation.step()
        total += counted(simulation)[0]
        assert 0 <= forgotten(length)[0] - total <= 16
        assert simulation.scheduler.reset_prefix_cache(reset_running_requests=True)
    simulation.finish()
    assert request.num_preemptions == 2
    assert total + counted(simulation)[0] == forgotten(410)[0]


def test_a_chat_that_is_no_longer_remembered_resumes_from_its_prefix_hit(monkeypatch):
    monkeypatch.setattr(evictions, "REMEMBERED_CHATS", 1)
    simulation = simulate()
    first, _ = simulation.complete(random_tokens(300), 10)
    simulation.complete(random_tokens(60, seed=1))
    assert counted(simulation) == forgotten(310)
    simulation.complete(first + random_tokens(30, seed=2), 10)
    assert 40 < counted(simulation)[0] <= 40 + BLOCK
