"""RoPE on the real engine, at positions where float32 angles fail and tables have ended."""

from dataclasses import replace

import pytest
from families import SERVED, TRAINED, save_model
from support.engine import Engine
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.tiny import random_tokens

SINKS, WINDOW = 5, 43
POLICY = {"sink_tokens": SINKS, "window": WINDOW}
# Two layers of this window reach back 84 tokens, so the oracle needs only the head and the tail.
HEAD, TAIL = random_tokens(SINKS), random_tokens(150, seed=1)


def generate_at(engine, length, max_tokens=4):
    """The result of a prompt of `length` tokens, with the middle that cannot matter cut out."""
    (result,) = engine.generate([HEAD + [7] * (length - len(HEAD + TAIL)) + TAIL], max_tokens=max_tokens)
    return replace(result, prompt=HEAD + TAIL)


@pytest.mark.parametrize("family", ["llama2", "mistral"])
@pytest.mark.parametrize("length", [2**20, pytest.param(2**24 + 2**20, marks=pytest.mark.slow)])
def test_matches_the_oracle_millions_of_tokens_in(family, length, tmp_path):
    model = save_model(tmp_path, *SERVED[family])
    with Engine(model, {**POLICY, "stream_limit": length + 8}, block_size=256, max_num_seqs=1) as engine:
        assert_exact(model, generate_at(engine, length), SINKS, WINDOW)


def test_longrope_follows_the_cache_and_not_the_stream(tmp_path):
    """Streams that cross the switch point at 32 tokens, alone and beside a longer one."""
    model = save_model(tmp_path, *SERVED["phi3"])
    crossing, long = random_tokens(30), random_tokens(2 * TRAINED, seed=1)
    with Engine(model, {"sink_tokens": 4, "window": 28}) as engine:
        results = engine.generate([crossing], prompt_logprobs=0, max_tokens=4)
        results += engine.generate([crossing, long], prompt_logprobs=0, max_tokens=4)
    for result in results:
        assert_exact(model, result, 4, 28)
    assert oracle_error(model, results[0], 4, 28, rope_length=TRAINED) > 100 * TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(("family", "stream_limit"), [("llama-dynamic", 2**22), ("mistral-dynamic", 200)])
def test_dynamic_frequencies_ignore_the_stream_limit(family, stream_limit, tmp_path):
    """The family matrix has the default limit; a cache that fits is not rescaled at all."""
    model = save_model(tmp_path, *SERVED[family])
    with Engine(model, {"sink_tokens": 4, "window": 20, "stream_limit": stream_limit}) as engine:
        (result,) = engine.generate([random_tokens(150)], prompt_logprobs=0)
    assert_exact(model, result, 4, 20, rope_length=2)
    assert oracle_error(model, result, 4, 20, rope_length=150) > 100 * TOLERANCE
