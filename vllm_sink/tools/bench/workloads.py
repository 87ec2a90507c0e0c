"""What each server is asked to do. Every length is a multiple of the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

from vllm_sink.tools.bench.dummy import Message
from vllm_sink.tools.bench.load import (
    Decoding,
    bench_serve,
    cache_config,
    empty_cache,
    first_token_ms,
    streams_on,
)
from vllm_sink.tools.bench.setups import SHARED_PIN_CACHES, Setups
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.server import Server

MAX_STREAMS = 256
WARM_TURNS, PARKED_TURNS = 7, 3
# In caches: 32k, 128k, 1M and 4M tokens for a cache of 4k.
STREAM_LENGTHS, MIXED_LENGTH, COLD_LENGTH = (8, 32), 256, 1024
MESSAGES_PER_CACHE, CHAT_MESSAGES = 16, 392
SHORT_STREAMS = 15


@dataclass(frozen=True)
class Step:
    milliseconds: float
    length: float
    """Of the batch's sequences, averaged over them and over the steps."""


@dataclass(frozen=True)
class Workloads:
    setups: Setups
    batches: Sequence[int]

    def decode(self, server: Server, name: str) -> dict[int, Step]:
        """Step times with every stream's cache full."""
        return {batch: self._step(server, self._full_caches(name, batch, "decode")) for batch in self.batches}

    def shared(self, server: Server, name: str) -> dict[int, Step]:
        """The same after a long opening that all streams share, and that the policy pins."""
        opening = self._ids(SHARED_PIN_CACHES * self.setups.cache, "opening")
        first_token_ms(server, opening)
        streams = [opening + own for own in self._full_caches(name, max(self.batches), "shared")]
        pin = len(opening) if name == "sink" else None
        return {batch: self._step(server, streams[:batch], pin) for batch in self.batches}

    def mixed(self, server: Server, name: str) -> Step:
        """One very long stream among short ones. For full attention it is as long as the cache."""
        cache = self.setups.cache
        long = self._ids(MIXED_LENGTH * cache if name == "sink" else cache - self._midpoint, "mixed")
        return self._step(server, [long, *(self._ids(cache // 4, "mixed", i) for i in range(SHORT_STREAMS))])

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
                results[length] = streams.measure(self._midpoint // 2)
        return results

    def chat(self, server: Server, name: str) -> tuple[float, float]:
        """The first turn that the server sees of a long chat, and the median of the next ones."""
        turns = self._turns()
        if name == "full":
            turns = [turn[:1] + turn[1 - MESSAGES_PER_CACHE :] for turn in turns]
        cold, *warm = (first_token_ms(server, turn) for turn in turns)
        return cold, median(warm)

    def parked(self, server: Server, name: str) -> tuple[float, float]:
        """Medians of turns whose blocks have left the device: loaded from the host, and computed again."""
        first, *turns = self._turns()
        first_token_ms(server, first)
        loaded, computed = [], []
        for turn in turns[:PARKED_TURNS]:
            empty_cache(server, host_too=False)
            loaded.append(first_token_ms(server, turn))
            empty_cache(server, host_too=True)
            computed.append(first_token_ms(server, turn))
        if server.metrics()["vllm_sink_resumed_requests_total"] != PARKED_TURNS:
            raise UserError("The chat did not fit in host memory. Pass a larger --kv-offloading-size.")
        return median(loaded), median(computed)

    def cold(self, server: Server, name: str) -> float:
        return first_token_ms(server, self._ids(COLD_LENGTH * self.setups.cache, "cold"))

    def warm_up(self, server: Server) -> None:
        first_token_ms(server, self._ids(2 * self.setups.cache, "warm-up"))
        first_token_ms(server, self.setups.model.chat(2, "warm-up", 16))

    @property
    def _midpoint(self) -> int:
        return self.setups.cache // 32

    def _turns(self) -> list[list[Message]]:
        length = self.setups.cache // MESSAGES_PER_CACHE
        chat = self.setups.model.chat(CHAT_MESSAGES + 2 * WARM_TURNS, "chat", length)
        return [chat[:end] for end in range(CHAT_MESSAGES, len(chat) + 1, 2)]

    def _full_caches(self, name: str, count: int, seed: str) -> list[list[int]]:
        """Prompts after which a stream sees one cache of tokens: under full attention, at the midpoint."""
        cache = self.setups.cache
        # Windows start anywhere in a block, as they do in real traffic.
        lengths = [cache - self._midpoint if name == "full" else cache + 1 + i for i in range(count)]
        return [self._ids(length, seed, i) for i, length in enumerate(lengths)]

    def _step(self, server: Server, prompts: list[list[int]], pin: int | None = None) -> Step:
        with streams_on(server) as streams:
            streams.add(prompts, 2 * self.setups.cache, pin)
            decoding = streams.measure(self._midpoint)
        if decoding.streams != len(prompts):
            raise UserError(f"Only {decoding.streams:g} streams fit. Name fewer with --batches.")
        return Step(decoding.step_ms, mean(map(len, prompts)) + decoding.generated)

    def _ids(self, num_tokens: int, *seed: object) -> list[int]:
        return self.setups.model.token_ids(num_tokens, seed)
