"""The real engine against the oracle."""

import pytest
from support.engine import Engine
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import generate_with_poison, scheduler_of
from support.tiny import random_tokens, tiny_model

from vllm_sink.policy import rewind_margin

SINKS, WINDOW = 5, 40
POLICY = {"sink_tokens": SINKS, "window": WINDOW}
EDGES = [WINDOW - 1, WINDOW, WINDOW + 1, SINKS + WINDOW - 1, SINKS + WINDOW, SINKS + WINDOW + 1]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, {**POLICY, "max_sink_tokens": 500}, max_num_batched_tokens=64) as engine:
        yield engine


def take_stats(engine):
    return engine.call(lambda llm: scheduler_of(llm).take_sink_stats())


def test_prefill_and_decode_at_the_edges_of_window_and_cache(engine, model):
    prompts = [random_tokens(length, seed=length) for length in [1, *EDGES, 200]]
    for result in engine.generate(prompts, max_tokens=50, prompt_logprobs=0):
        assert_exact(model, result, SINKS, WINDOW)


@pytest.mark.parametrize(
    "control",
    [
        {"sink_tokens": 0, "window": SINKS + WINDOW},
        {**POLICY, "rerotate": False},
        {**POLICY, "window": WINDOW + 1},
        {**POLICY, "sink_tokens": SINKS - 1},
    ],
)
def test_controls_fail(engine, model, control):
    (result,) = engine.generate([random_tokens(200)], prompt_logprobs=0)
    assert oracle_error(model, result, **control) > 100 * TOLERANCE


def test_different_pins_share_a_batch_and_a_text(engine, model):
    # With the longest, pin plus window passes the trained length.
    pins = [0, 1, 16, 17, 100, 490]
    prompt = random_tokens(600, seed=1)
    for _ in ("cold", "warm"):
        results = engine.generate([prompt] * len(pins), pins=pins, max_tokens=6)
        for pin, result in zip(pins, results, strict=True):
            assert_exact(model, result, pin, WINDOW)
    assert min(result.num_cached_tokens for result in results) >= 600 - 16


def test_after_a_prefix_hit(engine, model):
    (first,) = engine.generate([random_tokens(150, seed=2)], max_tokens=70)
    turns = [first.token_ids + random_tokens(9), first.prompt[:-3] + random_tokens(9), first.prompt[:30]]
    for result in engine.generate(turns, max_tokens=8):
        assert result.num_cached_tokens >= len(result.prompt) - 9 - 16
        assert_exact(model, result, SINKS, WINDOW)


def test_up_to_the_cache_size_it_is_stock_vllm(engine, model):
    prompts = [random_tokens(length, seed=3) for length in (7, SINKS + WINDOW - 4)]
    with Engine(model) as stock:
        expected = stock.generate(prompts, max_tokens=5, prompt_logprobs=0)
    for ours, theirs in zip(engine.generate(prompts, max_tokens=5, prompt_logprobs=0), expected, strict=True):
        assert ours.output == theirs.output
        assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=TOLERANCE)
        assert ours.output_logprobs == pytest.approx(theirs.output_logprobs, abs=TOLERANCE)


def test_the_horizon_skips_the_middle_and_changes_nothing(engine, model):
    prompt, sampling = random_tokens(1500, seed=4), {"max_tokens": 20, "temperature": 1.0, "seed": 7}
    take_stats(engine)
    (jumped,) = engine.generate([prompt], **sampling)
    stats = take_stats(engine)
    assert stats.computed_prompt_tokens <= 2 * (WINDOW - 1) + SINKS + WINDOW + rewind_margin(WINDOW)
    assert stats.computed_prompt_tokens + stats.skipped_prompt_tokens == len(prompt)
    assert_exact(model, jumped, SINKS, WINDOW)

    (rewound,) = engine.generate([prompt[:-250] + random_tokens(5)], max_tokens=4)
    assert rewound.num_cached_tokens >= 1250 - 16
    assert_exact(model, rewound, SINKS, WINDOW)

    (whole,) = engine.generate([prompt], prompt_logprobs=0, **sampling)
    assert take_stats(engine).skipped_prompt_tokens == 0
    assert whole.output == jumped.output


def test_the_horizon_is_tight():
    """With blocks of one token and no margin, the jump lands exactly on the bound."""
    model, window = tiny_model(initializer_range=0.3), 4

    def set_run_up(llm, run_up):
        scheduler = scheduler_of(llm)
        scheduler._horizon = type(scheduler._horizon)(run_up, run_up, alignment=1)
        llm.reset_prefix_cache()

    with Engine(model, {"sink_tokens": 1, "window": window}, block_size=1) as engine:
        reach = engine.call(lambda llm: scheduler_of(llm)._horizon.reach)
        errors = {}
        for run_up in (reach, reach - 1):
            engine.call(set_run_up, run_up)
            results = engine.generate([random_tokens(300, seed) for seed in range(4)])
            errors[run_up] = max(oracle_error(model, result, 1, window) for result in results)
    assert reach == 2 * (window - 1)
    assert errors[reach] < TOLERANCE < errors[reach - 1] / 10


def test_fewer_horizon_windows_compute_less_and_still_reuse_turns():
    with Engine(tiny_model(num_hidden_layers=6), {**POLICY, "horizon_windows": 2}) as engine:
        (first,) = engine.generate([random_tokens(3000)], max_tokens=5)
        assert take_stats(engine).computed_prompt_tokens <= 3 * WINDOW + SINKS + rewind_margin(WINDOW)
        (second,) = engine.generate([[*first.token_ids, 5]])
    assert second.num_cached_tokens >= 3005 - 16


@pytest.mark.parametrize(
    ("sinks", "window", "block_size", "chunk"),
    [
        (4, 29, 8, 9),
        (33, 7, 32, 512),
        pytest.param(0, 20, 16, 17, marks=pytest.mark.slow),
        pytest.param(3, 1, 4, 8, marks=pytest.mark.slow),
        pytest.param(16, 48, 128, 100, marks=pytest.mark.slow),
        pytest.param(6, 13, 5, 1, marks=pytest.mark.slow),
    ],
)
def test_any_block_and_chunk_size(model, sinks, window, block_size, chunk):
    options = {"block_size": block_size, "max_num_batched_tokens": chunk, "max_num_seqs": min(chunk, 4)}
    prompts = [random_tokens(length, length) for length in (window, sinks + window, 3 * (sinks + window))]
    with Engine(model, {"sink_tokens": sinks, "window": window}, **options) as engine:
        for result in engine.generate(prompts, max_tokens=10, prompt_logprobs=0):
            assert_exact(model, result, sinks, window)


@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("is_caching", [True, False])
def test_preempted_streams_longer_than_a_poisoned_pool(model, is_async, is_caching):
    options = {
        "async_scheduling": is_async,
        "enable_prefix_caching": is_caching,
        "max_num_batched_tokens": 32,
    }
    prompts = [random_tokens(length, length) for length in (10, 12, 14, 1600)]
    with Engine(model, POLICY, num_gpu_blocks_override=10, **options) as engine:
        results, num_preemptions, usage = engine.call(generate_with_poison, prompts, 60, True)
    assert num_preemptions > 0
    assert usage == 0
    assert len(results) == len(prompts)
    for result in results:
        assert_exact(model, result, SINKS, WINDOW)
