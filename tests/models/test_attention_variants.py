"""Each variant of attention on the real engine, against the oracle, five times past its trained length."""

import pytest
import torch
from attention_variants import ENGINE_OPTIONS, VARIANTS, reference_model
from families import TRAINED, make_model, save_model
from support.cpu_flash_attention import use_flash_attention
from support.engine import Engine, EngineError
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import generate_with_poison, horizons, impl_names
from support.oracle import oracle_logprobs
from support.tiny import random_tokens

SINKS, WINDOW = 5, 43
# With this pin the cache is longer than the trained length, so the query's position is capped.
LONG_PIN = 30
POLICY = {"sink_tokens": SINKS, "window": WINDOW, "max_sink_tokens": LONG_PIN}
QUICK = {"deepseek-v3"}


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
    folder, model = save_model(tmp_path, *VARIANTS[family]), reference_model(*VARIANTS[family])
    prompts = [random_tokens(5 * TRAINED), random_tokens(2 * TRAINED, seed=1), random_tokens(30, seed=2)]
    with Engine(folder, POLICY, max_num_batched_tokens=200, **ENGINE_OPTIONS.get(family, {})) as engine:
        long, pinned, short = engine.generate(
            prompts, pins=[None, LONG_PIN, None], prompt_logprobs=0, max_tokens=4
        )
        (next_turn,) = engine.generate([long.token_ids + random_tokens(9, seed=3)], max_tokens=2)
    assert next_turn.num_cached_tokens == 5 * TRAINED
    for result, pin in ((long, SINKS), (pinned, LONG_PIN), (short, SINKS), (next_turn, SINKS)):
        assert_exact(model, result, pin, WINDOW)

    assert oracle_error(model, long, 0, WINDOW) > 100 * TOLERANCE
    assert oracle_error(model, long, SINKS, WINDOW, rerotate=False) > 100 * TOLERANCE


def use_flash_attention_for_narrow_values():
    use_flash_attention()
    from vllm.v1.attention.backends import flash_attn, flash_attn_diffkv

    from vllm_sink.cpu import narrow_values
    from vllm_sink.cpu.attention import TorchPagedImpl

    narrow_values.register_backend = lambda *args: None
    flash_attn_diffkv.is_flash_attn_varlen_func_available = lambda: True
    flash_attn_diffkv.get_flash_attn_version = lambda **kwargs: 3
    flash_attn_diffkv.flash_attn_varlen_func = flash_attn.flash_attn_varlen_func
    flash_attn_diffkv.FlashAttentionDiffKVImpl.do_kv_cache_update = TorchPagedImpl.do_kv_cache_update


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "impl"),
    [
        ("bloom", {"attention_backend": "TRITON_ATTN"}, "SinkTritonImpl"),
        ("mimo-v2", {"attention_backend": "TRITON_ATTN_DIFFKV"}, "SinkTritonDiffKVImpl"),
        ("mimo-v2", {"setup": use_flash_attention_for_narrow_values}, "SinkFlashDiffKVImpl"),
    ],
)
def test_the_gpu_path_matches_the_oracle_with_freed_blocks_poisoned(family, options, impl, tmp_path):
    model_type, settings = VARIANTS[family]
    # Few heads take less time to interpret, and BLOOM's become wide enough for Triton attention.
    heads = {"num_attention_heads": 2}
    if family == "mimo-v2":
        heads |= {"swa_num_attention_heads": 2, "num_key_value_heads": 1, "swa_num_key_value_heads": 2}
    variant = model_type, settings | heads
    options = {**options, **ENGINE_OPTIONS.get(family, {}), "num_gpu_blocks_override": 100}
    folder, prompt = save_model(tmp_path, *variant), random_tokens(TRAINED + 40)
    with Engine(folder, POLICY, max_num_batched_tokens=60, enable_prefix_caching=False, **options) as engine:
        assert impl in engine.call(impl_names)
        (result,), *_ = engine.call(
            generate_with_poison, [prompt], 3, False, [LONG_PIN], {"prompt_logprobs": 0}
        )
    model = reference_model(*variant)
    assert_exact(model, result, LONG_PIN, WINDOW)
    assert oracle_error(model, result, LONG_PIN, WINDOW, rerotate=False) > 100 * TOLERANCE


@pytest.mark.slow
def test_llama4_jumps_exactly_and_the_stream_limit_does_not_turn_its_query_scale_on(tmp_path):
    model_type, settings = VARIANTS["llama4"]
    model = save_model(tmp_path, model_type, {**settings, "attn_temperature_tuning": False})
    options = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 40}
    with Engine(model, POLICY, enable_prefix_caching=False, **options) as engine:
        (result,), *_ = engine.call(generate_with_poison, [random_tokens(620)], 6)
        reach, reach_for_cuts = engine.call(horizons)
    assert (reach, reach_for_cuts) == (settings["attention_chunk_size"] - 1 + WINDOW - 1, None)
    assert_exact(model, result, SINKS, WINDOW)


@pytest.mark.slow
def test_an_fp8_cache_of_narrow_values_is_refused(tmp_path):
    with pytest.raises(EngineError, match=r"narrower than keys cached as fp8.*Set --kv-cache-dtype"):
        Engine(save_model(tmp_path, *VARIANTS["mimo-v2"]), POLICY, kv_cache_dtype="fp8").close()
