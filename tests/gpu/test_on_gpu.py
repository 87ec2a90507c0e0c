"""The CUDA kernels, and real `vllm serve` under its default CUDA graphs and torch.compile."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from support.engine import Remote
from support.exactness import oracle_errors
from support.merge_case import CASES, check
from support.server import serve
from support.tiny import random_tokens, tiny_model

pytestmark = pytest.mark.gpu

SINKS, WINDOW = 5, 100
# Mean logprob error against the float32 oracle.
TOLERANCE, FP8_TOLERANCE = 0.02, 0.2
WIDE = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.07}
SERVERS = {
    "llama": ("llama", WIDE, []),
    "qwen3": ("qwen3", WIDE, []),
    "soft-cap": (
        "gemma2",
        {**WIDE, "sliding_window": 32, "attn_logit_softcapping": 2.0, "tie_word_embeddings": True},
        ["--dtype", "bfloat16"],
    ),
    "flash-attention-2": ("llama", WIDE, ["--attention-config", '{"flash_attn_version": 2}']),
    "fp8": ("llama", WIDE, ["--kv-cache-dtype", "fp8"]),
    "ngram": ("llama", WIDE, ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']),
}


def check_on_gpu(case):
    from vllm_sink.kernels.sink_attention import merge_sinks

    check(case, merge_sinks, "cuda")


@pytest.fixture(scope="module")
def gpu():
    with Remote(on_gpu=True) as child:
        yield child


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_matches_float64(gpu, name):
    gpu.call(check_on_gpu, CASES[name])
    gpu.call(check_on_gpu, replace(CASES[name], dtype=torch.bfloat16))


@pytest.mark.parametrize("name", SERVERS)
def test_a_server_matches_the_oracle(name):
    model_type, config, flags = SERVERS[name]
    model = tiny_model(model_type, **config)
    policy = ("--kv-policy", "sink", "--kv-sink-tokens", SINKS, "--kv-window", WINDOW)
    # Below the window, across its edge, with a long pin, and beyond the horizon.
    requests = [(10, SINKS), (WINDOW - 9, SINKS), (400, 90), (400, 0), (2000, 30)]

    def complete(request):
        return server.complete(random_tokens(request[0]), pin=request[1], max_tokens=150)

    with (
        serve(model, "--dtype", "float16", *policy, *flags, on_gpu=True) as server,
        ThreadPoolExecutor() as pool,
    ):
        cold, warm = list(pool.map(complete, requests)), list(pool.map(complete, requests))
        assert "Capturing CUDA graphs" in server.log
    for (_, pin), result in zip(requests * 2, cold + warm, strict=True):
        error = oracle_errors(model, result, pin, WINDOW).mean()
        assert error < (FP8_TOLERANCE if name == "fp8" else TOLERANCE)
        if pin == 90:
            assert error < oracle_errors(model, result, pin, WINDOW, rerotate=False).mean() / 2
