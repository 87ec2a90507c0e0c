"""Servers on vLLM's Triton attention."""

import pytest
from serving import FP8_TOLERANCE, LONG_WINDOW, NGRAM, SOFT_CAP, check_server, wide_model
from support.devices import gpu_generation

pytestmark = pytest.mark.gpu

TRITON = ("--attention-backend", "TRITON_ATTN")


def test_batches_on_both_sides_of_the_size_where_it_stops_splitting():
    model = wide_model(num_attention_heads=16, num_key_value_heads=8)
    check_server(model, *TRITON, log_says="TRITON_ATTN", copies=5)


def test_float32_chooses_it():
    check_server(wide_model("qwen3", 128), "--dtype", "float32", log_says="TRITON_ATTN", window=LONG_WINDOW)


def test_soft_capping_beside_local_layers():
    check_server(wide_model("gemma2", 256, **SOFT_CAP), *TRITON, "--dtype", "float32", log_says="TRITON_ATTN")


def test_ngram_speculation():
    check_server(wide_model(), *TRITON, *NGRAM, log_says="TRITON_ATTN")


def test_an_fp8_cache():
    if gpu_generation() < 8.9:
        pytest.skip("this GPU has no fp8")
    flags = ("--kv-cache-dtype", "fp8")
    check_server(wide_model(), *TRITON, *flags, log_says="TRITON_ATTN", tolerance=FP8_TOLERANCE)
