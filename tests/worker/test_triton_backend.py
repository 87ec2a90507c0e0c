"""vLLM's Triton attention and the sink kernels, interpreted inside the real engine."""

import pytest
from support.engine import Engine, EngineError
from support.exactness import assert_exact, assert_exact_with_fp8
from support.inside import generate_with_poison, impl_names, set_kv_scales
from support.server import serve
from support.tiny import random_tokens, tiny_model

SINKS, WINDOW = 5, 40
POLICY = {"sink_tokens": SINKS, "window": WINDOW}


def start(model, policy=POLICY, **options):
    return Engine(model, policy, attention_backend="TRITON_ATTN", max_num_batched_tokens=64, **options)


@pytest.mark.slow
def test_a_server_with_mixed_pins():
    model = tiny_model(head_dim=32)
    flags = ("--kv-policy", "sink", "--kv-window", WINDOW, "--attention-backend", "TRITON_ATTN")
    with serve(model, *flags) as server:
        for length, pin in ((WINDOW - 2, SINKS), (90, 37)):
            result = server.complete(random_tokens(length), pin=pin, max_tokens=5, prompt_logprobs=0)
            assert_exact(model, result, pin, WINDOW)
        assert "| TRITON_ATTN" in server.log


@pytest.mark.slow
def test_decode_batches_too_large_to_split():
    # With 32 KV heads, vLLM splits the sequences of at most four requests.
    model = tiny_model(head_dim=32, num_attention_heads=32, num_key_value_heads=32, num_hidden_layers=1)
    prompts = [[*random_tokens(48), token] for token in range(3, 8)]
    with start(model) as engine:
        engine.generate(prompts[:1])
        results = engine.generate(prompts, max_tokens=2)
    for result in results:
        assert_exact(model, result, SINKS, WINDOW)


@pytest.mark.slow
def test_a_jump_with_freed_blocks_poisoned():
    model = tiny_model(head_dim=32)
    with start(model, enable_prefix_caching=False) as engine:
        assert engine.call(impl_names) == {"SinkTritonImpl"}
        (result,), *_ = engine.call(generate_with_poison, [random_tokens(900)], 20)
    assert_exact(model, result, SINKS, WINDOW)


@pytest.mark.slow
def test_an_fp8_cache_with_scales():
    model, scale = tiny_model(head_dim=32), 0.3
    with start(model, kv_cache_dtype="fp8") as engine:
        engine.call(set_kv_scales, scale)
        (result,) = engine.generate([random_tokens(100)], max_tokens=5, prompt_logprobs=0)
    assert_exact_with_fp8(model, result, SINKS, WINDOW, scale)


@pytest.mark.slow
@pytest.mark.parametrize("window", [WINDOW, 12], ids=["with-an-edge", "within-a-block"])
def test_a_draft_model_sees_what_its_target_sees(window):
    """The draft is the target, so its tokens are accepted only if its own attention is right."""
    model = tiny_model("qwen3", head_dim=32)
    draft = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    policy = {**POLICY, "window": window}
    draft["attention_backend"] = "TRITON_ATTN"
    with start(model, policy, speculative_config=draft, disable_log_stats=False) as engine:
        (result,) = engine.generate([random_tokens(60)], max_tokens=25)
        counts = engine.call(lambda llm: {m.name: getattr(m, "value", None) for m in llm.get_metrics()})
    assert_exact(model, result, SINKS, window)
    assert counts["vllm:spec_decode_num_accepted_tokens"] == counts["vllm:spec_decode_num_draft_tokens"] > 0


@pytest.mark.parametrize(
    ("head_dim", "dtype", "cause"), [(16, "float32", "head_size"), (32, "bfloat16", "--dtype float32")]
)
def test_what_it_cannot_run_is_refused(head_dim, dtype, cause):
    with pytest.raises(EngineError, match=f"no attention backend.*TRITON_ATTN: .*{cause}"):
        start(tiny_model(head_dim=head_dim), dtype=dtype).close()


def layers_have_alibi():
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    TritonAttentionImpl.process_weights_after_loading = lambda impl, dtype: setattr(impl, "alibi_slopes", [1])


def test_a_layer_with_alibi_is_refused_whatever_its_config_says():
    with pytest.raises(EngineError, match="biases or masks its scores by position"):
        start(tiny_model(head_dim=32), setup=layers_have_alibi).close()
