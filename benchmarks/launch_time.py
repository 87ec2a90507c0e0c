"""The host time that the sink kernels add to a layer outside a CUDA graph. Needs a GPU or the null device."""

import statistics
import timeit

import torch

from vllm_sink.kernels.rotation import Rotation
from vllm_sink.kernels.sink_layer import Parts, Scratch, SinkLayer, Sinks, Step
from vllm_sink.kernels.tiling import parts_to_reserve

# Llama-3-8B's heads.
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
PIN, WINDOW, BLOCK_SIZE, LENGTH = 16, 4080, 64, 2**15
# Few enough that the GPU's queue never fills and makes the host wait.
CALLS = 100


def microseconds(num_tokens: int) -> float:
    scratch = Scratch(torch.device("cuda"))
    scratch.reserve(parts_to_reserve(HEADS, max_edge_tokens=1), HEAD_SIZE)
    with torch.device("cuda"):
        pins, starts, lengths, narrow = (
            torch.tensor(values, dtype=torch.int32) for values in ([PIN], [0, num_tokens], [LENGTH], [WINDOW])
        )
        table = torch.zeros(1, LENGTH // BLOCK_SIZE, dtype=torch.int32)
        query, output = torch.zeros(2, num_tokens, HEADS, HEAD_SIZE, dtype=torch.bfloat16)
        cache = torch.zeros(1, KV_HEADS, BLOCK_SIZE, 2 * HEAD_SIZE, dtype=torch.bfloat16)
        rotation = Rotation(torch.zeros(HEAD_SIZE // 2, dtype=torch.int64))
        window = Parts(output, torch.zeros(HEADS, num_tokens))
    layer = SinkLayer(Sinks(pins, WINDOW, WINDOW, LENGTH, rotation), scratch, scale=1.0)
    step = Step(table, starts, lengths, narrow, num_tokens, has_edge=num_tokens == 1)
    times = timeit.repeat(
        lambda: layer.attend(query, cache, step, output, lambda: window),
        setup=torch.cuda.synchronize,
        number=CALLS,
        repeat=21,
    )
    return statistics.median(times) / CALLS * 1e6


if __name__ == "__main__":
    for name, num_tokens in (("decode", 1), ("prefill of 64 tokens", 64), ("prefill of 8,192 tokens", 8192)):
        print(f"{name}: {microseconds(num_tokens):.1f} µs a layer")
