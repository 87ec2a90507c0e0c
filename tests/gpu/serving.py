"""Real `vllm serve`, under its default CUDA graphs and torch.compile, against the oracle."""

from concurrent.futures import ThreadPoolExecutor

from support.exactness import oracle_errors
from support.server import serve
from support.tiny import random_tokens, tiny_model

SINKS = 5
# Only the second is long enough for the stock kernels to split a sequence.
WINDOW, LONG_WINDOW = 100, 600
# Mean logprob error against the float32 oracle.
TOLERANCE, FP8_TOLERANCE = 0.02, 0.2
FLAGS = ["--kv-policy", "sink", "--kv-sink-tokens", SINKS, "--kv-max-sink-tokens", 400, "--block-size", 64]
FLAGS += ["--dtype", "float16", "--max-num-seqs", 32, "--gpu-memory-utilization", 0.05]
NGRAM = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
SOFT_CAP = {"sliding_window": 32, "attn_logit_softcapping": 2.0, "tie_word_embeddings": True}


def wide_model(model_type="llama", head_dim=64, **config):
    shape = {"hidden_size": 256, "head_dim": head_dim, "max_position_embeddings": 900}
    return tiny_model(model_type, initializer_range=0.07, **shape, **config)


def check_server(model, *flags, log_says, window=WINDOW, tolerance=TOLERANCE, copies=1):
    # (prompt, pin): below the window, across its edge, with long pins, and beyond the horizon.
    requests = [(10, SINKS), (window - 9, SINKS), (window + 300, 90), (window + 300, 0)]
    requests += [(window + 600, 380), (2 * window + 1000, 30)]

    def complete(request, **options):
        return server.complete(random_tokens(request[0]), pin=request[1], max_tokens=150, **options)

    with (
        serve(model, *FLAGS, "--kv-window", window, *flags, on_gpu=True) as server,
        ThreadPoolExecutor(32) as pool,
    ):
        # Alone, a short request replays a graph with lengths that are least like those of its capture.
        lone = server.complete(random_tokens(10), max_tokens=30)
        cold, warm = list(pool.map(complete, requests)), list(pool.map(complete, requests * copies))
        scored = complete(requests[2], prompt_logprobs=0)
        log = server.log
    assert "Capturing CUDA graphs" in log
    assert log_says in log
    pins = [SINKS, *(pin for _, pin in requests * 2), requests[2][1]]
    errors = []
    for pin, result in zip(pins, [lone, *cold, *warm[-len(requests) :], scored], strict=True):
        errors.append(oracle_errors(model, result, pin, window).mean())
        assert errors[-1] < tolerance, (len(result.prompt), pin)
        if pin == 90:
            control = oracle_errors(model, result, pin, window, rerotate=False).mean()
            assert errors[-1] < control / 2
    print(f"Worst mean error {max(errors):.1e}; with the pin unturned {control:.1e}")
    assert "JIT compilation during inference" not in log
