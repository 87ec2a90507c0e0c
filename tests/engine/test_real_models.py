"""Trained models through the HTTP server."""

import threading

import pytest
import torch
from support.golden import load_golden
from support.server import serve
from support.tiny import random_tokens

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
POOL = ("--kv-cache-memory-bytes", 2**27)


def serve_golden(golden, *flags):
    sizes = "--kv-sink-tokens", golden["sink_tokens"], "--kv-window", golden["window"]
    return serve(golden["model"], "--kv-policy", "sink", *sizes, *POOL, *flags)


def golden_errors(result, golden):
    errors = (torch.tensor(result.prompt_logprobs) - torch.tensor(golden["logprobs"])).abs()
    print(f"{golden['model']}: largest error {errors.max():.1e}, mean {errors.mean():.1e}")
    return errors


@pytest.mark.parametrize(
    ("name", "largest", "mean"),
    [
        ("smollm2-135m-instruct-s16-w240", 1e-3, 1e-3),
        ("smollm2-135m-instruct-s4-w124", 1e-3, 1e-3),
        # Pythia is noisy in float32.
        ("pythia-160m-s16-w112", 1e-2, 1e-3),
    ],
)
def test_logprobs_match_the_papers_code(name, largest, mean):
    golden = load_golden(name)
    with serve_golden(golden) as server:
        scored = server.complete(golden["token_ids"], prompt_logprobs=0, max_tokens=12)
        rescored = server.complete(scored.token_ids, prompt_logprobs=0)
    errors = golden_errors(scored, golden)
    assert errors.max() < largest
    assert errors.mean() < mean
    assert scored.output_logprobs == pytest.approx(rescored.prompt_logprobs[-12:], abs=largest)


@pytest.mark.slow
@pytest.mark.parametrize("length", [160, pytest.param(None, marks=pytest.mark.extra)])
def test_triton_attention_matches_the_papers_code(length):
    golden = load_golden("smollm2-135m-instruct-s4-w124")
    token_ids = golden["token_ids"][:length]
    golden = {**golden, "token_ids": token_ids, "logprobs": golden["logprobs"][: len(token_ids) - 1]}
    # With no room for a longer pin there are fewer programs to interpret.
    with serve_golden(golden, "--attention-backend", "TRITON_ATTN", "--kv-max-sink-tokens", 4) as server:
        server.http.timeout = 1800
        scored = server.complete(golden["token_ids"], prompt_logprobs=0)
        assert "| TRITON_ATTN" in server.log
    assert golden_errors(scored, golden).max() < 1e-3


@pytest.mark.slow
def test_up_to_the_cache_size_logprobs_are_stock_vllms():
    prompt = load_golden("smollm2-135m-instruct-s16-w240")["token_ids"][:255]
    logprobs = []
    for flags in ((), ("--kv-policy", "sink")):
        with serve(SMOLLM, "--max-model-len", 256, *flags, *POOL) as server:
            logprobs.append(server.complete(prompt, prompt_logprobs=0).prompt_logprobs)
    assert logprobs[1] == pytest.approx(logprobs[0], abs=1e-3)


@pytest.mark.slow
@pytest.mark.extra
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
