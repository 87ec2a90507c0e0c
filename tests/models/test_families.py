"""Every family on the real engine, against the oracle, several times past its trained length."""

import pytest
from families import SERVED, TRAINED, save_model, with_heads_of_32
from support.engine import Engine
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import generate_with_poison, horizons, impl_names
from support.tiny import random_tokens

SINKS, WINDOW = 5, 43
# With this pin the cache is longer than the trained length, so the query's position is capped.
LONG_PIN = 30
POLICY = {"sink_tokens": SINKS, "window": WINDOW, "max_sink_tokens": LONG_PIN}
QUICK = {"llama3", "qwen3-yarn", "gpt-j", "phi4-mini", "gpt-oss"}
WITHOUT_GLOBAL_ROPE = ("cohere2", "nemotron-h", "granite4")
ENGINE_OPTIONS = {
    # LongRoPE models default to their short length.
    "phi3": {"max_model_len": TRAINED},
    "phi4-mini": {"max_model_len": TRAINED},
    # Stock vLLM gives this model's local layers one token more than Hugging Face does.
    "cohere2": {"hf_overrides": {"sliding_window": 11}},
    # These are saved without a processor; tests/media shows them images.
    **{
        name: {"language_model_only": True}
        for name, (_, config) in SERVED.items()
        if "vision_config" in config
    },
}


# What reaches these families' attention is as in one of the others, and Triton's interpreter is slow.
ORDINARY = {"minimax-m2", "granite", "seed-oss", "olmo2", "nemotron", "ernie4.5", "cohere", "exaone4"}
ORDINARY |= {"starcoder2", "ministral3", "llama-linear", "llama-dynamic", "mistral-llama3", "mistral-linear"}
ORDINARY |= {"mistral-dynamic", "mixtral", "qwen2-moe", "qwen3-moe", "glm", "glm4-moe", "qwen2-vl", "olmo3"}
ORDINARY |= {"gemma3-vision", "phi3", "granite4", "lfm2"}


def families(quick, extra=()):
    return [
        pytest.param(
            name, marks=[pytest.mark.slow] * (name not in quick) + [pytest.mark.extra] * (name in extra)
        )
        for name in SERVED
    ]


@pytest.mark.parametrize("family", families(QUICK))
def test_matches_the_oracle_far_past_the_trained_length(family, tmp_path):
    model = save_model(tmp_path, *SERVED[family])
    prompts = [random_tokens(5 * TRAINED), random_tokens(3 * TRAINED, seed=1), random_tokens(30, seed=2)]
    with Engine(model, POLICY, max_num_batched_tokens=200, **ENGINE_OPTIONS.get(family, {})) as engine:
        long, pinned, short = engine.generate(
            prompts, pins=[None, LONG_PIN, None], prompt_logprobs=0, max_tokens=4
        )
        reach, configured = engine.call(horizons)
    assert configured is None if reach is None else reach <= configured
    assert_exact(model, long, SINKS, WINDOW)
    assert_exact(model, pinned, LONG_PIN, WINDOW, rope_length=SINKS + WINDOW)
    assert_exact(model, short, SINKS, WINDOW)

    assert oracle_error(model, long, 0, WINDOW, rope_length=SINKS + WINDOW) > 100 * TOLERANCE
    if family not in WITHOUT_GLOBAL_ROPE:
        assert oracle_error(model, long, SINKS, WINDOW, rerotate=False) > 100 * TOLERANCE


@pytest.mark.parametrize("family", families(quick={"gpt-oss"}, extra=ORDINARY))
def test_matches_the_oracle_on_triton_attention_with_freed_blocks_poisoned(family, tmp_path):
    model_type, settings = SERVED[family]
    model, pins = save_model(tmp_path, model_type, with_heads_of_32(settings)), [SINKS, LONG_PIN]
    options = {
        "attention_backend": "TRITON_ATTN",
        "enable_prefix_caching": False,
        **ENGINE_OPTIONS.get(family, {}),
    }
    prompts = [random_tokens(TRAINED + 7), random_tokens(TRAINED + 40, seed=1)]
    with Engine(model, POLICY, max_num_batched_tokens=90, num_gpu_blocks_override=100, **options) as engine:
        assert "SinkTritonImpl" in engine.call(impl_names)
        results, *_ = engine.call(generate_with_poison, prompts, 3, False, pins, {"prompt_logprobs": 0})
    short, pinned = sorted(results, key=lambda result: len(result.prompt))
    assert_exact(model, short, SINKS, WINDOW)
    assert_exact(model, pinned, LONG_PIN, WINDOW, rope_length=SINKS + WINDOW)
    assert oracle_error(model, pinned, 0, WINDOW, rope_length=SINKS + WINDOW) > 100 * TOLERANCE
