"""Tokens a second of any OpenAI server, as a client sees them while the server evicts."""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from vllm_sink.tools.errors import UserError
from vllm_sink.tools.server import Server

NUM_STREAMS = 8


class Speeds(NamedTuple):
    prefill: float
    one_stream: float
    many_streams: float


def measure_speeds(server: Server, prompts: Iterator[list[int]], num_output: int, repeats: int) -> Speeds:
    """The lone stream gives the median of `repeats` runs. Each prompt must be new to the server."""
    token_times(server, next(prompts), 2)
    prefills, lone_streams = [], []
    for _ in range(repeats):
        prompt, start = next(prompts), time.perf_counter()
        times = token_times(server, prompt, num_output)
        prefills.append(len(prompt) / (times[0] - start))
        lone_streams.append(joint_speed([times]))
    with ThreadPoolExecutor(NUM_STREAMS) as clients:
        stream = partial(token_times, server, num_output=num_output)
        streams = list(clients.map(stream, [next(prompts) for _ in range(NUM_STREAMS)]))
    return Speeds(statistics.median(prefills), statistics.median(lone_streams), joint_speed(streams))


def joint_speed(streams: Sequence[Sequence[float]]) -> float:
    """Tokens a second, from when the last stream has begun until the first one ends."""
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    if end <= start:
        raise UserError("One stream ended before another began. Raise --tokens.")
    return sum(start < arrival <= end for times in streams for arrival in times) / (end - start)


def token_times(server: Server, prompt: list[int], num_output: int) -> list[float]:
    """When each generated token arrived."""
    body = {"prompt": prompt, "max_tokens": num_output, "temperature": 0, "ignore_eos": True, "stream": True}
    # Each server's way to count the tokens so far in every event, which need not hold exactly one.
    body |= {
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "timings_per_token": True,
    }
    times: list[float] = []
    # llama.cpp hangs up after a stream without saying so.
    with server.client.stream(
        "POST", "/v1/completions", json=body, headers={"Connection": "close"}
    ) as response:
        if response.is_error:
            raise UserError(f"A benchmark request failed: {response.read().decode()}")
        for line in response.iter_lines():
            if line.startswith("data: {"):
                times += [time.perf_counter()] * (_count_tokens(line) - len(times))
    if len(times) != num_output:
        raise UserError(f"A stream ended after {len(times)} of its {num_output} tokens.")
    return times


def _count_tokens(line: str) -> int:
    event = json.loads(line.removeprefix("data: "))
    if "error" in event:
        raise UserError(f"A benchmark request failed: {event['error']['message']}")
    return event["usage"]["completion_tokens"] if event.get("usage") else event["timings"]["predicted_n"]
