"""The GPU path on a CPU: vLLM's FlashAttention backend, our subclass and the interpreted sink kernel."""

import sys
from types import ModuleType

import pytest
from support.cpu_flash_attention import use_flash_attention
from support.engine import Engine, EngineError
from support.exactness import assert_exact, assert_exact_with_fp8
from support.inside import generate_with_poison, impl_names, set_kv_scales
from support.tiny import random_tokens, tiny_model

SINKS, WINDOW = 5, 40
POLICY = {"sink_tokens": SINKS, "window": WINDOW}


def start(model, **options):
    return Engine(model, POLICY, setup=use_flash_attention, max_num_batched_tokens=64, **options)


def test_mixed_pins_and_lengths_match_the_oracle():
    model, pins = tiny_model(), [SINKS, SINKS, 0, 37]
    with start(model) as engine:
        assert engine.call(impl_names) == {"SinkFlashAttentionImpl"}
        prompts = [random_tokens(length, length) for length in (3, WINDOW - 2, 90, 130)]
        results = engine.generate(prompts, pins=pins, max_tokens=10, prompt_logprobs=0)
    for pin, result in zip(pins, results, strict=True):
        assert_exact(model, result, pin, WINDOW)


def test_tiles_that_straddle_the_window_never_load_a_freed_block():
    model = tiny_model()
    with start(model, enable_prefix_caching=False) as engine:
        results, *_ = engine.call(generate_with_poison, [random_tokens(150), random_tokens(900)], 20)
    for result in results:
        assert_exact(model, result, SINKS, WINDOW)


def test_soft_capping_beside_local_layers():
    model = tiny_model(
        "gemma2",
        head_dim=16,
        sliding_window=12,
        attn_logit_softcapping=2.0,
        query_pre_attn_scalar=4,
        tie_word_embeddings=True,
    )
    with start(model) as engine:
        assert engine.call(impl_names) == {"SinkFlashAttentionImpl", "FlashAttentionImpl"}
        (result,) = engine.generate([random_tokens(120)], max_tokens=5, prompt_logprobs=0)
    assert_exact(model, result, SINKS, WINDOW)


def choose_backends_as_an_a100():
    # vLLM's CUDA platform imports its kernels, which need a driver. Choosing a backend does not.
    sys.modules["vllm._C_stable_libtorch"] = ModuleType("kernels")
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    from vllm_sink.cpu.platform import TorchCpuPlatform

    CudaPlatformBase.get_device_capability = lambda *args: DeviceCapability(8, 0)
    TorchCpuPlatform.get_attn_backend_cls = CudaPlatformBase.get_attn_backend_cls


def test_what_the_gpu_cannot_do_is_refused_with_the_way_out():
    options = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    causes = r"FLASH_ATTN: .*kv_cache_dtype not supported.*TRITON_ATTN: .*head_size.*--kv-cache-dtype"
    with pytest.raises(EngineError, match=causes):
        Engine(tiny_model(), POLICY, setup=choose_backends_as_an_a100, **options).close()


@pytest.mark.parametrize("setup", [use_flash_attention, None])
def test_an_fp8_cache_with_scales(setup):
    model, scale = tiny_model(), 0.3
    with Engine(model, POLICY, setup=setup, kv_cache_dtype="fp8") as engine:
        engine.call(set_kv_scales, scale)
        (result,) = engine.generate([random_tokens(150)], max_tokens=5, prompt_logprobs=0)
    assert_exact_with_fp8(model, result, SINKS, WINDOW, scale)
