"""The GPU path of latent attention on a CPU: vLLM's backends, our mixins and the interpreted sink kernel."""

from functools import partial

import pytest
from support.cpu_latent_backends import use_latent_backend
from support.engine import Engine, EngineError
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import generate_with_poison
from support.tiny import random_tokens, tiny_model

pytestmark = pytest.mark.slow

SINKS, WINDOW, LONG_PIN, TRAINED = 5, 24, 70, 32
POLICY = {"sink_tokens": SINKS, "window": WINDOW, "max_sink_tokens": LONG_PIN}


def deepseek():
    """vLLM's backends take no smaller latent."""
    sizes = {"kv_lora_rank": 256, "qk_rope_head_dim": 64, "qk_nope_head_dim": 48, "v_head_dim": 32}
    shape = {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "first_k_dense_replace": 2,
        "max_position_embeddings": TRAINED,
    }
    return tiny_model("deepseek_v3", q_lora_rank=32, initializer_range=0.1, **sizes, **shape)


def start(backend, flash_version, workspace_tokens=2**16, policy=POLICY, **options):
    setup = partial(use_latent_backend, backend, flash_version, workspace_tokens)
    return Engine(deepseek(), policy, setup=setup, max_num_batched_tokens=96, **options)


def heads_expanded_at_once(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {layer.impl.prefill._num_heads for layer in layers}


@pytest.mark.parametrize(
    ("backend", "flash_version", "workspace_tokens", "heads_at_once"),
    [("TRITON_MLA", 2, 2**16, 2), ("FLASH_ATTN_MLA", 3, 80, 1)],
)
def test_mixed_steps_match_the_oracle_with_freed_blocks_poisoned(
    backend, flash_version, workspace_tokens, heads_at_once
):
    """Steps mix decodes with prompts' last few tokens, which FlashAttention absorbs, and with long chunks."""
    pins = {WINDOW - 2: 0, 100: LONG_PIN, 5 * TRAINED: SINKS}
    prompts = [random_tokens(length, length) for length in pins]
    with start(
        backend, flash_version, workspace_tokens, enable_prefix_caching=False, num_gpu_blocks_override=60
    ) as engine:
        assert engine.call(heads_expanded_at_once) == {heads_at_once}
        results, *_ = engine.call(
            generate_with_poison, prompts, 4, False, list(pins.values()), {"prompt_logprobs": 0}
        )
    assert len(results) == len(prompts)
    for result in results:
        assert_exact(deepseek(), result, pins[len(result.prompt)], WINDOW)
    assert oracle_error(deepseek(), results[-1], SINKS, WINDOW, rerotate=False) > 100 * TOLERANCE


def test_a_window_without_a_whole_block_is_refused():
    with pytest.raises(EngineError, match="Raise --kv-window to at least 17"):
        start("TRITON_MLA", 2, policy={"window": 16}).close()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_dtype": "fp8"}, "latents .* as fp8.*Set --kv-cache-dtype"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculation on latent"),
        ({"enable_lora": True}, "LoRA on latent.*Drop --enable-lora"),
        ({"attention_backend": "FLASHMLA"}, "FLASHMLA attention backend.*Use FLASH_ATTN_MLA"),
    ],
)
def test_what_is_not_exact_is_refused_with_the_way_out(options, cause):
    with pytest.raises(EngineError, match=f"PolicyError: .*{cause}"):
        Engine(deepseek(), POLICY, **options).close()
