"""Chats wait in host memory between their turns, on the real engine."""

import pytest
from media.streams import Stream, error, generate
from support import drafts
from support.engine import sampling_params, to_result
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import scheduler_of
from support.media_models import media_model
from support.tiny import random_tokens, tiny_model

from connectors.chats import (
    BLOCK,
    SINKS,
    WINDOW,
    Chats,
    parking_engine,
    take_counts,
    two_group_model,
)


@pytest.fixture(scope="module")
def engine():
    with parking_engine(tiny_model(), num_chats=10) as running:
        yield running


def empty_the_device(engine):
    assert engine.call(lambda llm: llm.reset_prefix_cache())


def check_turns(engine, model, num_chats, **oracle_options):
    take_counts(engine)
    chats = Chats.begin(engine, num_chats)
    assert bool(take_counts(engine).skipped_prompt_tokens) != bool(oracle_options.get("full_layers"))
    for _ in range(2):
        results, recomputed = chats.turn(message_length=9)
        counts = take_counts(engine)
        assert max(recomputed) <= 2 * BLOCK
        assert counts.computed_prompt_tokens <= num_chats * (9 + 2 * BLOCK)
        assert counts.resumed_requests >= num_chats - 10
    chats.assert_exact(model, results, **oracle_options)


@pytest.mark.parametrize("num_chats", [30, pytest.param(200, marks=pytest.mark.slow)])
def test_chats_take_turns_in_a_pool_that_holds_ten(engine, num_chats):
    assert engine.call(lambda llm: llm.reset_prefix_cache(reset_connector=True))
    check_turns(engine, tiny_model(), num_chats)


@pytest.mark.slow
def test_with_several_cache_groups():
    with parking_engine(two_group_model(), num_chats=5, groups=2) as engine:
        assert engine.call(lambda llm: len(scheduler_of(llm).kv_cache_config.kv_cache_groups)) == 2
        check_turns(engine, two_group_model(), 30)


@pytest.mark.slow
def test_with_latent_attention():
    ranks = {"q_lora_rank": 24, "kv_lora_rank": 32, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    model = tiny_model("deepseek_v3", qk_nope_head_dim=16, qk_rope_head_dim=8, v_head_dim=12, **ranks)
    with parking_engine(model, num_chats=10) as engine:
        chats = Chats.begin(engine, 3)
        empty_the_device(engine)
        results, recomputed = chats.turn()
    assert max(recomputed) <= 2 * BLOCK
    chats.assert_exact(model, results)


@pytest.mark.slow
def test_under_speculation(tmp_path):
    model, speculation = drafts.eagle3(tmp_path)
    with parking_engine(model, 10, speculative_config={"num_speculative_tokens": 3, **speculation}) as engine:
        check_turns(engine, model, 30)


def resume_without_the_pin(llm, prompt):
    """Loads the window alone, as vLLM's own connector does."""
    parking = scheduler_of(llm).connector.connector_scheduler
    places = parking._places_to_load
    parking._places_to_load = lambda *args: places(*args)[1:]
    try:
        (output,) = llm.generate({"prompt_token_ids": prompt}, sampling_params(), use_tqdm=False)
    finally:
        del parking._places_to_load
    return to_result(output)


def test_a_load_that_left_out_the_pin_would_be_seen(engine):
    (first,) = engine.generate([random_tokens(150, seed=1000)])
    engine.generate([random_tokens(300, seed) for seed in range(1001, 1011)])
    empty_the_device(engine)
    wrong = engine.call(resume_without_the_pin, first.token_ids)
    assert wrong.num_cached_tokens == 144
    assert oracle_error(tiny_model(), wrong, SINKS, WINDOW) > 10 * TOLERANCE


def test_the_run_up_after_a_jump_is_never_served(engine):
    prompt = random_tokens(1000, seed=2000)
    engine.generate([prompt])
    # The jump lands at 664, and windows are exact from 742 on.
    for length, num_cached in [(990, 984), (760, 752), (730, BLOCK), (710, BLOCK)]:
        empty_the_device(engine)
        (result,) = engine.generate(
            [prompt[:length]], extra_args={"kv_transfer_params": {"max_offload_tokens": 0}}
        )
        assert result.num_cached_tokens == num_cached
        assert_exact(tiny_model(), result, SINKS, WINDOW)


def test_tenants_and_pins_share_nothing_on_the_host(engine):
    def cached_tokens(llm, salt, pin):
        assert llm.reset_prefix_cache()
        prompt = {"prompt_token_ids": random_tokens(450, seed=3000), "cache_salt": salt}
        return llm.generate(prompt, sampling_params(pin), use_tqdm=False)[0].num_cached_tokens

    requests = [("one", 16), ("other", 16), ("one", 8), ("one", 16)]
    # The third shares only two blocks, which neither pin affects.
    assert [engine.call(cached_tokens, *request) for request in requests] == [0, 0, 16, 448]


@pytest.mark.slow
def test_a_full_host_pool_costs_a_cold_turn_and_nothing_else():
    # Room for 128 blocks: a few chats.
    with parking_engine(tiny_model(), num_chats=5, kv_offloading_size=2**-11) as engine:
        chats = Chats.begin(engine, 20)
        results, recomputed = chats.turn()
        assert sum(count > WINDOW for count in recomputed) > 10
        chats.assert_exact(tiny_model(), results)
        few = Chats.begin(engine, 2, seed=100)
        empty_the_device(engine)
        results, recomputed = few.turn()
        assert max(recomputed) <= BLOCK
        few.assert_exact(tiny_model(), results)


@pytest.mark.slow
def test_a_parked_chat_with_media_keeps_its_positions():
    model = media_model("qwen3-vl", max_position_embeddings=96)
    window = 51
    with parking_engine(model, 10, policy={"sink_tokens": SINKS}, max_model_len=SINKS + window) as engine:
        (first,) = generate(engine, Stream.of("qwen3-vl", 8, ending=""))
        empty_the_device(engine)
        longer = Stream.of("qwen3-vl", 10)
        (second,) = generate(engine, longer, max_tokens=4)
        assert second.num_cached_tokens >= len(first.prompt) - BLOCK > 2 * window
        assert error(model, longer, second, SINKS, window) < TOLERANCE
        assert error(model, longer, second, SINKS, window + 1) > 10 * TOLERANCE
        # Any client can send this. It must move no position.
        stray = {"kv_transfer_params": {"mrope_position_delta": -7}}
        text = Stream("Only text, and enough of it to leave the window behind. " * 2, {})
        (result,) = generate(engine, text, max_tokens=2, extra_args=stray)
        assert error(model, text, result, SINKS, window) < TOLERANCE
