"""One small engine's geometry, and what its counters should say, worked out without the product's code."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support.tiny import random_tokens

SINKS, WINDOW, BLOCK, POOL = 16, 64, 16, 24
# Layers, key and value, heads, channels, float32.
BLOCK_BYTES = BLOCK * 2 * 2 * 2 * 16 * 4
ENGINE_FLAGS = ["--max-num-batched-tokens", 64, "--kv-cache-memory-bytes", POOL * BLOCK_BYTES]
FLAGS = ["--kv-policy", "sink", "--kv-window", WINDOW, *ENGINE_FLAGS]


def evicted_blocks(length, pin=SINKS):
    """Blocks in which a stream's last token sees nothing."""
    last = length - 1
    seen = {token // BLOCK for token in range(last + 1) if token < pin or token > last - WINDOW}
    return last // BLOCK + 1 - len(seen)


def completion(prompt_length, max_tokens, seed, **body):
    prompt = random_tokens(prompt_length, seed)
    return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0, **body}


def complete(server, *args, **body):
    return server.post("/v1/completions", **completion(*args, **body)).raise_for_status().json()


def overfill_the_pool(server, seed):
    """Eight streams are admitted while short, and cannot all grow to a full window."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda stream: complete(server, 8, 80, seed + stream), range(8)))


@contextmanager
def endless_stream(client, model="model", seed=0):
    """Generates until the block ends."""
    body = completion(8, 100_000, seed, model=model, stream=True)
    with client.stream("POST", "/v1/completions", json=body) as response:
        yield response.raise_for_status()
