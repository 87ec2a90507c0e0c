"""Real `vllm serve`, under its default CUDA graphs and torch.compile, against the oracle."""

from concurrent.futures import ThreadPoolExecutor

from support.exactness import oracle_errors
from support.server import serve
from support.tiny import random_tokens, tiny_model

SINKS, WINDOW = 5, 100
# Mean logprob error against the float32 oracle.
TOLERANCE, FP8_TOLERANCE = 0.02, 0.2
# (prompt, pin): below the window, across its edge, with long pins, and beyond the horizon.
REQUESTS = [(10, SINKS), (WINDOW - 9, SINKS), (400, 90), (400, 0), (700, 380), (2000, 30)]
FLAGS = ["--kv-policy", "sink", "--kv-sink-tokens", SINKS, "--kv-window", WINDOW, "--kv-max-sink-tokens", 400]
FLAGS += ["--dtype", "float16", "--block-size", 64, "--max-num-seqs", 32, "--gpu-memory-utilization", 0.05]
NGRAM = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
SOFT_CAP = {"sliding_window": 32, "attn_logit_softcapping": 2.0, "tie_word_embeddings": True}


def wide_model(model_type="llama", head_dim=64, **config):
    return tiny_model(model_type, hidden_size=256, head_dim=head_dim, initializer_range=0.07, **config)


def check_server(model, *flags, log_says, tolerance=TOLERANCE, copies=1):
    def complete(request, **options):
        return server.complete(random_tokens(request[0]), pin=request[1], max_tokens=150, **options)

    with serve(model, *FLAGS, *flags, on_gpu=True) as server, ThreadPoolExecutor(32) as pool:
        # Alone, a short request replays a graph with lengths that are least like those of its capture.
        lone = server.complete(random_tokens(10), max_tokens=30)
        cold, warm = list(pool.map(complete, REQUESTS)), list(pool.map(complete, REQUESTS * copies))
        scored = complete(REQUESTS[2], prompt_logprobs=0)
        log = server.log
    assert "Capturing CUDA graphs" in log
    assert log_says in log
    pins = [SINKS, *(pin for _, pin in REQUESTS * 2), REQUESTS[2][1]]
    errors = []
    for pin, result in zip(pins, [lone, *cold, *warm[-len(REQUESTS) :], scored], strict=True):
        errors.append(oracle_errors(model, result, pin, WINDOW).mean())
        assert errors[-1] < tolerance, (len(result.prompt), pin)
        if pin == 90:
            control = oracle_errors(model, result, pin, WINDOW, rerotate=False).mean()
            assert errors[-1] < control / 2
    print(f"Worst mean error {max(errors):.1e}; with the pin unturned {control:.1e}")
    assert "JIT compilation during inference" not in log
