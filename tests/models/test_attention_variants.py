"""Each variant of attention on the real engine, against the oracle, five times past its trained length."""

import pytest
import torch
from attention_variants import VARIANTS
from families import TRAINED, make_model, save_model
from support.engine import Engine
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.oracle import oracle_logprobs
from support.tiny import random_tokens

SINKS, WINDOW = 5, 43
# With this pin the cache is longer than the trained length, so the query's position is capped.
LONG_PIN = 30
POLICY = {"sink_tokens": SINKS, "window": WINDOW, "max_sink_tokens": LONG_PIN}
QUICK = {"deepseek-v3"}
ENGINE_OPTIONS = {
    "llama4": {"override_generation_config": {"attn_temperature_tuning": True}},
    # Stock vLLM gives this model's local layers one token less than Hugging Face does.
    "mimo-v2": {"hf_overrides": {"sliding_window_size": 12}},
}


# Hugging Face's DeepSeek has no query scale.
@pytest.mark.parametrize("family", [name for name in VARIANTS if name != "mistral-large-3"])
def test_the_oracle_is_the_model_itself_while_the_text_fits(family):
    model, tokens = make_model(*VARIANTS[family]), random_tokens(SINKS + WINDOW)
    plain = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    torch.testing.assert_close(oracle_logprobs(model, tokens, SINKS, WINDOW), plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in VARIANTS]
)
def test_matches_the_oracle_far_past_the_trained_length(family, tmp_path):
    model = save_model(tmp_path, *VARIANTS[family])
    prompts = [random_tokens(5 * TRAINED), random_tokens(2 * TRAINED, seed=1), random_tokens(30, seed=2)]
    with Engine(model, POLICY, max_num_batched_tokens=200, **ENGINE_OPTIONS.get(family, {})) as engine:
        long, pinned, short = engine.generate(
            prompts, pins=[None, LONG_PIN, None], prompt_logprobs=0, max_tokens=4
        )
        (next_turn,) = engine.generate([long.token_ids + random_tokens(9, seed=3)], max_tokens=2)
    assert next_turn.num_cached_tokens == 5 * TRAINED
    for result, pin in ((long, SINKS), (pinned, LONG_PIN), (short, SINKS), (next_turn, SINKS)):
        assert_exact(model, result, pin, WINDOW)

    assert oracle_error(model, long, 0, WINDOW) > 100 * TOLERANCE
    assert oracle_error(model, long, SINKS, WINDOW, rerotate=False) > 100 * TOLERANCE
