"""What the real scheduler recomputes. The simulated worker checks every block that a query reads."""

import pytest
from support.scheduler import LAYERS_PER_GROUP, Simulation
from support.tiny import random_tokens

from vllm_sink.policy import rewind_margin

WINDOW, SINKS, BLOCK = 64, 16, 16
MARGIN = rewind_margin(WINDOW)
HORIZON = LAYERS_PER_GROUP * (WINDOW - 1)


def simulate(num_blocks=400, **options):
    defaults = {"block_size": BLOCK, "max_num_batched_tokens": 128, "max_num_seqs": 16}
    return Simulation(window=WINDOW, sink_tokens=SINKS, num_blocks=num_blocks, **{**defaults, **options})


@pytest.mark.parametrize("local_window", [None, 24])
def test_interleaved_chats_compute_only_the_new_message_while_a_stream_churns_the_pool(local_window):
    simulation = simulate(num_blocks=260 * (2 if local_window else 1), local_window=local_window)
    endless = simulation.add(random_tokens(10, seed=99), max_tokens=10**6)
    chats = [random_tokens(40, seed=chat) for chat in range(8)]
    for turn in range(12):
        for chat, history in enumerate(chats):
            message = random_tokens(25, seed=100 * chat + turn + 10)
            reply_length = 90 if (turn + chat) % 4 == 0 else 9
            chats[chat], computed = simulation.complete(history + message, reply_length, pin=40)
            assert turn == 0 or computed <= len(message) + 2 * BLOCK
    assert endless.num_output_tokens > 2000


def test_an_endless_stream_leaves_an_idle_chat_cached():
    simulation = simulate(num_blocks=100)
    history, _ = simulation.complete(random_tokens(300), 30)
    simulation.complete(random_tokens(10, seed=1), max_tokens=4000)
    assert simulation.complete([*history, 5])[1] <= 2 * BLOCK


@pytest.mark.parametrize("rewind", [1, 3, 100, MARGIN])
@pytest.mark.parametrize("end", ["prompt", "reply"])
@pytest.mark.parametrize("prompt_length", [380, 3000])
def test_a_request_may_differ_within_the_margin_of_either_end(prompt_length, end, rewind):
    simulation, prompt = simulate(), random_tokens(prompt_length)
    history, _ = simulation.complete(prompt, max_tokens=600)
    kept = (prompt if end == "prompt" else history)[:-rewind]
    assert simulation.complete(kept + random_tokens(10, seed=1))[1] <= 10 + BLOCK


def test_the_middle_is_not_kept():
    simulation = simulate()
    history, _ = simulation.complete(random_tokens(20), max_tokens=3000)
    cached_tokens = BLOCK * sum(block.block_hash is not None for block in simulation.pool.blocks)
    assert cached_tokens <= SINKS + 2 * WINDOW + MARGIN + 2 * BLOCK
    assert simulation.complete(history[:1500])[1] > HORIZON


def test_a_retention_interval_keeps_windows_of_the_middle():
    simulation = simulate()
    simulation.managers[0].retention_interval = 512
    history, _ = simulation.complete(random_tokens(20), max_tokens=2000)
    assert simulation.complete(history[:1030])[1] == 1030 - 1024


def test_pins_share_their_head_and_nothing_that_a_pin_affects():
    simulation, prompt = simulate(), random_tokens(200)
    simulation.complete(prompt, pin=16)
    assert simulation.complete(prompt, pin=48)[1] == 200 - (16 + WINDOW)
    assert simulation.complete(prompt, pin=48)[1] <= BLOCK


def test_a_salt_shares_nothing():
    simulation, prompt = simulate(), random_tokens(200)
    simulation.complete(prompt, cache_salt="one")
    assert simulation.complete(prompt, cache_salt="two")[1] == 200


@pytest.mark.parametrize("is_caching", [True, False])
@pytest.mark.parametrize("length", [500, 5000, 200_000])
def test_a_cold_prompt_costs_the_same_at_any_length(length, is_caching):
    _, computed = simulate(enable_prefix_caching=is_caching).complete(random_tokens(length))
    assert computed <= HORIZON + SINKS + WINDOW + MARGIN


def test_siblings_of_a_long_prompt_compute_it_once():
    simulation, prompt = simulate(), random_tokens(5000)
    for _ in range(4):
        simulation.add(prompt)
    simulation.finish()
    assert simulation.worker.num_computed_tokens <= HORIZON + SINKS + WINDOW + MARGIN + 3 * BLOCK


def test_a_prompt_ten_times_the_pool_does_not_block_the_small_ones_behind_it():
    simulation = simulate(num_blocks=24)
    requests = [simulation.add(random_tokens(24 * BLOCK * 10), 300)]
    requests += [simulation.add(random_tokens(30, seed=seed), 100) for seed in range(1, 6)]
    simulation.finish()
    assert [request.num_output_tokens for request in requests] == [300] + [100] * 5
    assert any(request.num_preemptions for request in requests)


def test_a_waiting_request_is_not_looked_up_on_every_step(monkeypatch):
    simulation = simulate(num_blocks=24)
    running = simulation.add(random_tokens(100), max_tokens=700)
    simulation.step()
    waiting = simulation.add(random_tokens(50_000, seed=1))
    manager, lookups = simulation.scheduler.kv_cache_manager, []
    lookup = manager.get_computed_blocks
    monkeypatch.setattr(manager, "get_computed_blocks", lambda *args: lookups.append(1) or lookup(*args))
    simulation.finish(running)
    assert waiting.num_computed_tokens == 0
    assert len(lookups) < 10
    simulation.finish(waiting, max_steps=20)


def test_blocks_held_stay_flat():
    simulation = simulate()
    request = simulation.add(random_tokens(10), max_tokens=120 * WINDOW)
    held = set()
    while not request.is_finished():
        simulation.step()
        held.add(399 - simulation.pool.get_num_free_blocks())
    assert max(held) <= (SINKS + WINDOW) // BLOCK + 1
    assert simulation.pool.get_num_free_blocks() == 399


@pytest.mark.parametrize("local_window", [None, 24])
def test_blocks_computed_without_their_context_are_never_cached(local_window):
    simulation = simulate(local_window=local_window)
    request, worker, num_checked = simulation.add(random_tokens(5000)), simulation.worker, 0
    while not request.is_finished():
        simulation.step()
        for block in simulation.pool.blocks:
            if block.block_hash is not None:
                (_, group, _), depth = worker.slots[block.block_id * BLOCK]
                assert depth > worker.num_layers - len(worker.windows) + group
                num_checked += 1
    assert num_checked > MARGIN // BLOCK


def test_a_chunk_that_a_priority_preemption_cancels_is_not_cached():
    options = {"scheduling_policy": "priority", "async_scheduling": False, "long_prefill_token_threshold": 32}
    simulation = simulate(**options)
    victim = simulation.add(random_tokens(380), priority=1)
    simulation.step()
    simulation.add(random_tokens(BLOCK, seed=1), max_tokens=2, priority=0)
    simulation.step()
    # The victim recycles just enough for its next chunk; the urgent request behind it then needs a block.
    taken = simulation.pool.get_new_blocks(simulation.pool.get_num_free_blocks())
    num_written = victim.num_computed_tokens
    assert simulation.step().preempted_req_ids == {victim.request_id}
    assert max(block.block_hash_num_tokens or 0 for block in simulation.pool.blocks) <= num_written
    simulation.pool.free_blocks(taken)
    simulation.finish()
