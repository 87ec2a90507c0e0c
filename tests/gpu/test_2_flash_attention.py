"""Servers on FlashAttention, in the version that vLLM picks for the GPU unless a test names one."""

import json

import pytest
from serving import FP8_TOLERANCE, LONG_WINDOW, NGRAM, SOFT_CAP, WINDOW, check_server, wide_model
from support.devices import gpu_generation

pytestmark = pytest.mark.gpu

FLASH = "Using FlashAttention version"


@pytest.fixture(autouse=True)
def needs_flash_attention():
    if gpu_generation() < 8:
        pytest.skip("this GPU has no FlashAttention")


@pytest.mark.parametrize(
    ("model_type", "head_dim", "window"),
    [("llama", 64, WINDOW), ("qwen3", 128, LONG_WINDOW), ("llama", 256, LONG_WINDOW)],
)
def test_head_sizes(model_type, head_dim, window):
    check_server(wide_model(model_type, head_dim), log_says=FLASH, window=window)


def test_soft_capping_beside_local_layers():
    check_server(wide_model("gemma2", **SOFT_CAP), "--dtype", "bfloat16", log_says=FLASH)


@pytest.mark.parametrize(("kv_heads", "window"), [(1, WINDOW), (2, LONG_WINDOW)])
def test_version_2(kv_heads, window):
    """Its log-sum-exp has another layout when it splits a sequence, and another with one KV head."""
    flags = ("--attention-config", '{"flash_attn_version": 2}')
    check_server(wide_model(num_key_value_heads=kv_heads), *flags, log_says=f"{FLASH} 2", window=window)


def test_graphs_of_mixed_batches():
    check_server(wide_model(), "--compilation-config", '{"cudagraph_mode": "FULL"}', log_says=FLASH)


def test_ngram_speculation():
    check_server(wide_model(), *NGRAM, log_says=FLASH)


def test_a_draft_model():
    draft = {"method": "draft_model", "model": wide_model("qwen3"), "num_speculative_tokens": 3}
    check_server(wide_model("qwen3"), "--speculative-config", json.dumps(draft), log_says=FLASH)


@pytest.mark.parametrize("version", [3, 4])
def test_an_fp8_cache(version):
    if int(gpu_generation()) not in {3: (9,), 4: (9, 10)}[version]:
        pytest.skip(f"FlashAttention {version} has no fp8 on this GPU")
    flags = ["--kv-cache-dtype", "fp8", "--dtype", "bfloat16"]
    flags += ["--attention-config", json.dumps({"flash_attn_version": version})]
    check_server(wide_model(), *flags, log_says=f"{FLASH} {version}", tolerance=FP8_TOLERANCE)
