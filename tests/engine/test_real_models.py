"""Trained models through the HTTP server."""

import threading

import pytest
import torch
from support.golden import load_golden
from support.server import serve
from support.tiny import random_tokens

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL = ("--kv-cache-memory-bytes", 2**27)


@pytest.mark.parametrize(
    ("name", "largest", "mean", "backend"),
    [
        ("smollm2-135m-instruct-s16-w240", 1e-3, 1e-3, "auto"),
        ("smollm2-135m-instruct-s4-w124", 1e-3, 1e-3, "auto"),
        pytest.param("smollm2-135m-instruct-s4-w124", 1e-3, 1e-3, "TRITON_ATTN", marks=pytest.mark.slow),
        # Pythia is noisy in float32.
        ("pythia-160m-s16-w112", 1e-2, 1e-3, "auto"),
    ],
)
def test_logprobs_match_the_papers_code(name, largest, mean, backend):
    golden = load_golden(name)
    flags = [
        "--kv-policy",
        "sink",
        "--kv-sink-tokens",
        golden["sink_tokens"],
        "--kv-window",
        golden["window"],
    ]
    with serve(golden["model"], *flags, "--attention-backend", backend, *POOL) as server:
        scored = server.complete(golden["token_ids"], prompt_logprobs=0, max_tokens=12)
        rescored = server.complete(scored.token_ids, prompt_logprobs=0)
    errors = (torch.tensor(scored.prompt_logprobs) - torch.tensor(golden["logprobs"])).abs()
    print(f"{name}: largest error {errors.max():.1e}, mean {errors.mean():.1e}")
    assert errors.max() < largest
    assert errors.mean() < mean
    assert scored.output_logprobs == pytest.approx(rescored.prompt_logprobs[-12:], abs=largest)


@pytest.mark.slow
def test_up_to_the_cache_size_logprobs_are_stock_vllms():
    prompt = load_golden("smollm2-135m-instruct-s16-w240")["token_ids"][:255]
    logprobs = []
    for flags in ((), ("--kv-policy", "sink")):
        with serve(SMOLLM, "--max-model-len", 256, *flags, *POOL) as server:
            logprobs.append(server.complete(prompt, prompt_logprobs=0).prompt_logprobs)
    assert logprobs[1] == pytest.approx(logprobs[0], abs=1e-3)


@pytest.mark.slow
def test_a_prompt_beyond_the_trained_length_and_ten_times_the_pool():
    """Prompt logprobs rule out the horizon, so all 20,000 tokens pass through 64 blocks."""
    flags = ("--kv-policy", "sink", "--kv-window", 240, "--max-num-batched-tokens", 256)
    with serve(SMOLLM, *flags, "--num-gpu-blocks-override", 64, *POOL) as server:
        results, held = [], []
        request = threading.Thread(
            target=lambda: results.append(server.complete(random_tokens(20_000), prompt_logprobs=0))
        )
        request.start()
        while request.is_alive():
            request.join(0.5)
            held.append(server.metric("vllm_sink_pinned_blocks") + server.metric("vllm_sink_window_blocks"))
        assert len(results[0].prompt_logprobs) == 19_999
        assert 16 <= max(held) <= 1 + (240 + 2 * 256) // 16 + 1
        assert server.metric("vllm_sink_free_blocks") == 63
        assert server.metric("vllm_sink_evicted_tokens_total") > 19_000
