"""Each kind of model that sees or hears, against the oracle."""

import pytest
from support.engine import Engine
from support.exactness import TOLERANCE
from support.media_models import FAMILIES, media_model

from media.streams import Stream, error, forget_all, generate, take_num_encoded

SINKS = 5
QUICK = ("qwen3-vl", "gemma3")
M_ROPE = ("qwen2.5-vl", "qwen3-vl", "qwen3.5")


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES],
)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def window(family):
    # Gemma 4's smallest image has 63 tokens.
    return 75 if family == "gemma4" else 51


@pytest.fixture(scope="module")
def engine(family, window):
    settings = {"max_num_batched_tokens": 72, "max_model_len": SINKS + window}
    if family == "gemma4":
        settings["limit_mm_per_prompt"] = {"video": 0}
    with Engine(
        media_model(family, max_position_embeddings=96), {"sink_tokens": SINKS}, **settings
    ) as engine:
        yield engine


@pytest.fixture
def model(family):
    return media_model(family, max_position_embeddings=96)


def test_every_token_matches_as_items_cross_the_edges_of_window_and_chunks(family, engine, model, window):
    stream = Stream.of(family, 9)
    (result,) = generate(engine, stream, prompt_logprobs=0, max_tokens=window + 5)
    assert len(result.prompt) > 3 * window
    assert error(model, stream, result, SINKS, window) < TOLERANCE
    if family in M_ROPE:
        assert error(model, stream, result, SINKS, window, closes_gap=False) > 100 * TOLERANCE
    if "gemma" in family:
        assert error(model, stream, result, SINKS, window, sees_ahead=False) > 100 * TOLERANCE


def test_a_jump_skips_the_encoder_and_the_next_turn_encodes_its_own_item(family, engine, model, window):
    forget_all(engine)
    take_num_encoded(engine)
    stream, longer = Stream.of(family, 40, ending=""), Stream.of(family, 41)
    (cold,) = generate(engine, stream, max_tokens=3)
    # Recurrent layers have no horizon.
    assert take_num_encoded(engine) == 40 if family == "qwen3.5" else take_num_encoded(engine) < 24
    (warm,) = generate(engine, longer, max_tokens=3)
    assert take_num_encoded(engine) == 1
    assert warm.num_cached_tokens > len(cold.prompt) - 64
    assert error(model, stream, cold, SINKS, window) < TOLERANCE
    assert error(model, longer, warm, SINKS, window) < TOLERANCE
