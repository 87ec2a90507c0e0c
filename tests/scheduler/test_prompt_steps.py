"""No step mixes prompt tokens with drafts: vLLM would score the drafts' rows as part of the prompt."""

import pytest
from support.scheduler import Simulation
from support.tiny import random_tokens

BLOCK, CHUNK = 4, 32


@pytest.fixture
def simulation():
    options = {"spec_method": "ngram", "spec_tokens": 3, "async_scheduling": False}
    return Simulation(window=80, sink_tokens=4, num_blocks=200, max_num_batched_tokens=CHUNK, **options)


def steps_of(simulation, request):
    steps = []
    while not request.is_finished():
        output = simulation.step()
        assert output.scheduled_spec_decode_tokens == {}
        steps.append(output.num_scheduled_tokens[request.request_id])
    return steps


def test_a_one_token_prompt_beside_a_decode(simulation):
    simulation.add(random_tokens(8), max_tokens=100)
    simulation.step()
    assert steps_of(simulation, simulation.add([7])) == [1]


def test_one_token_after_a_prefix_hit(simulation):
    prompt = random_tokens(2 * BLOCK + 1)
    simulation.complete(prompt)
    assert steps_of(simulation, simulation.add(prompt)) == [1]


def test_a_last_chunk_of_one_token_with_drafts_left_from_an_earlier_turn(simulation):
    request = simulation.add(random_tokens(CHUNK + 1))
    # Without async scheduling, drafts reach a streaming session after its turn has stopped.
    request.spec_token_ids = [-1] * 3
    assert steps_of(simulation, request) == [CHUNK, 1]
