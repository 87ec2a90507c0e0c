"""The policy beside stock vLLM on one device. Every length is a multiple of the cache."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from vllm_sink.tools.bench.dummy import DummyModel
from vllm_sink.tools.bench.load import Decoding, bench_serve, cache_config, first_token_ms, streams_on
from vllm_sink.tools.bench.report import Row, tokens_text
from vllm_sink.tools.bench.setups import FULL, WINDOW, Setups
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.output import note
from vllm_sink.tools.processes import has_gpu
from vllm_sink.tools.server import Server

CUTTING = "client-side cutting"
MAX_STREAMS = 256
# In CPU mode, a pool that holds one of the longest streams under full attention.
CPU_POOL_CACHES = 48
MEASURED_SECONDS = 2
WARM_TURNS = 7
# In caches: 32k, 128k and 4M tokens for a cache of 4k.
STREAM_LENGTHS, COLD_LENGTH = (8, 32), 1024
MESSAGES_PER_CACHE, CHAT_MESSAGES = 16, 392

Results = dict[str, Any]


@dataclass(frozen=True)
class Workloads:
    setups: Setups
    batches: Sequence[int]

    def decode(self, server: Server, name: str) -> dict[int, Decoding]:
        """Step times with every stream's cache full."""
        cache, steps = self.setups.cache, {}
        with streams_on(server) as streams:
            streams.add((self._ids(cache + 1, "decode", i) for i in range(max(self.batches))), 2 * cache)
            for batch in sorted(self.batches, reverse=True):
                streams.keep(batch)
                steps[batch] = streams.measure(MEASURED_SECONDS)
                if steps[batch].streams != batch:
                    raise UserError(f"Only {steps[batch].streams:g} streams fit. Name fewer with --batches.")
        return steps

    def prefill(self, server: Server, name: str) -> float:
        """Prompts short enough that the horizon skips nothing."""
        model = self.setups.model
        length = min(4, model.config.get("num_hidden_layers", 1)) * self.setups.cache
        sizes = {"input_len": length, "output_len": 1, "num_prompts": 8}
        return bench_serve(server, model.write(), seed=1, **sizes)["total_token_throughput"]

    def short(self, server: Server, name: str) -> float:
        cache = self.setups.cache
        sizes = {"input_len": cache // 4, "output_len": cache // 32, "num_prompts": 32, "max_concurrency": 16}
        return float(bench_serve(server, self.setups.model.write(), seed=2, **sizes)["mean_e2el_ms"])

    def capacity(self, server: Server, name: str) -> dict[int, Decoding]:
        """Offer more long streams than the pool holds."""
        cache, config, results = self.setups.cache, cache_config(server), {}
        pool = int(config["num_gpu_blocks"]) * int(config["block_size"])
        for length in (cache * multiple for multiple in STREAM_LENGTHS):
            # Under the policy, streams may share what they have evicted. That only makes filling quick.
            shared = self._ids(length - cache, "shared") if name == "sink" else []
            if shared:
                first_token_ms(server, shared)
            own = length - len(shared)
            count = min(pool // own, MAX_STREAMS) + 1
            with streams_on(server) as streams:
                streams.add((shared + self._ids(own, length, i) for i in range(count)), cache)
                results[length] = streams.measure(MEASURED_SECONDS)
        return results

    def chat(self, server: Server, name: str) -> tuple[float, float]:
        """The first turn that the server sees of a long chat, and the median of the next ones."""
        length = self.setups.cache // MESSAGES_PER_CACHE
        chat = self.setups.model.chat(CHAT_MESSAGES + 2 * WARM_TURNS, "chat", length)
        turns = [chat[:end] for end in range(CHAT_MESSAGES, len(chat) + 1, 2)]
        if name == "full":
            turns = [turn[:1] + turn[1 - MESSAGES_PER_CACHE :] for turn in turns]
        cold, *warm = (first_token_ms(server, turn) for turn in turns)
        return cold, median(warm)

    def cold(self, server: Server, name: str) -> float:
        return first_token_ms(server, self._ids(COLD_LENGTH * self.setups.cache, "cold"))

    def warm_up(self, server: Server) -> None:
        first_token_ms(server, self._ids(2 * self.setups.cache, "warm-up"))
        first_token_ms(server, self.setups.model.chat(2, "warm-up", 16))

    def _ids(self, num_tokens: int, *seed: object) -> list[int]:
        return self.setups.model.token_ids(num_tokens, seed)


def _decode_rows(results: Results, cache: int) -> Iterator[Row]:
    for batch, ours in sorted(results["sink"].items()):
        theirs = results["window"][batch].step_ms
        yield Row(f"Decode step, batch {batch}", ours.step_ms, WINDOW, theirs, "ms", at_most=1.02)


def _prefill_rows(results: Results, cache: int) -> Iterator[Row]:
    yield Row("Prefill throughput", results["sink"], WINDOW, results["window"], "tokens/s", at_least=0.97)


def _capacity_rows(results: Results, cache: int) -> Iterator[Row]:
    for (length, ours), speed, held in zip(results["sink"].items(), (6, 24), (None, 30), strict=True):
        theirs, where = results["full"][length], f"at {tokens_text(length)} tokens"
        speeds = (ours.tokens_per_second, FULL, theirs.tokens_per_second)
        yield Row(f"Decode throughput, pool full, {where}", *speeds, "tokens/s", at_least=speed)
        yield Row(f"Streams held {where}", ours.streams, FULL, theirs.streams, "streams", at_least=held)


def _short_rows(results: Results, cache: int) -> Iterator[Row]:
    yield Row("Requests shorter than the cache", results["sink"], FULL, results["full"], "ms", at_most=1.02)


def _pin_rows(results: Results, cache: int) -> Iterator[Row]:
    for batch, ours in sorted(results["pin"].items()):
        measure = f"Decode step with a {cache // 2:,}-token pin, batch {batch}"
        yield Row(measure, ours.step_ms, "a 16-token pin", results["sink"][batch].step_ms, "ms", at_most=1.1)


def _chat_rows(results: Results, cache: int) -> Iterator[Row]:
    (cold, warm), (_, cut) = results["sink"], results["full"]
    where = f"{tokens_text(CHAT_MESSAGES * (cache // MESSAGES_PER_CACHE) // 1000 * 1000)} tokens into a chat"
    yield Row(f"First token of a warm turn {where}", warm, CUTTING, cut, "ms", at_least=3, sooner=True)
    yield Row(f"First token of a cold turn {where}", cold, CUTTING, cut, "ms", sooner=True)


def _cold_rows(results: Results, cache: int) -> Iterator[Row]:
    measure = f"First token of a cold {tokens_text(COLD_LENGTH * cache)}-token prompt"
    yield Row(measure, results["sink"], WINDOW, results["window"], "ms", at_least=25, sooner=True)


# A group of rows: its workload, the servers that run it, and how the results are compared.
GROUPS: dict[str, tuple[str, tuple[str, str], Callable[[Results, int], Iterator[Row]]]] = {
    "decode": ("decode", ("sink", "window"), _decode_rows),
    "prefill": ("prefill", ("sink", "window"), _prefill_rows),
    "capacity": ("capacity", ("sink", "full"), _capacity_rows),
    "short": ("short", ("sink", "full"), _short_rows),
    "pin": ("decode", ("sink", "pin"), _pin_rows),
    "chat": ("chat", ("sink", "full"), _chat_rows),
    "cold": ("cold", ("sink", "window"), _cold_rows),
}


def measure(
    model: DummyModel, cache: int, batches: Sequence[int], flags: Sequence[str], groups: Sequence[str]
) -> list[Row]:
    """One server at a time, each started once."""
    sizes = [f"--max-num-seqs={MAX_STREAMS}"]
    if not has_gpu():
        sizes = [
            "--block-size=16",
            f"--num-gpu-blocks-override={CPU_POOL_CACHES * cache // 16}",
            "--max-num-seqs=64",
            "--max-num-batched-tokens=2048",
        ]
    setups = Setups(model, cache, [*sizes, *flags])
    workloads = Workloads(setups, batches)
    limit = (COLD_LENGTH + 1) * cache
    by_name = {
        "sink": setups.sink(limit),
        "window": setups.window(limit),
        "full": setups.full((max(STREAM_LENGTHS) + 1) * cache),
        "pin": setups.sink(limit, pin=cache // 2),
    }
    results: dict[str, Results] = defaultdict(dict)
    for name, setup in by_name.items():
        if wanted := dict.fromkeys(GROUPS[group][0] for group in groups if name in GROUPS[group][1]):
            with setup.serve() as server:
                workloads.warm_up(server)
                for workload in wanted:
                    results[workload][name] = getattr(workloads, workload)(server, name)
                    note(f"  {workload}: {results[workload][name]}")
    return [
        row for workload, _, rows in map(GROUPS.__getitem__, groups) for row in rows(results[workload], cache)
    ]
