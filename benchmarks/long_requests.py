"""Very long chats and prompts on real servers, where the model is too small to matter."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import product
from statistics import median

import psutil

from benchmarks.routes import cpu_ms
from vllm_sink.policy import MIN_DEFAULT_STREAM_LIMIT, Settings, rewind_margin
from vllm_sink.tools.bench.dummy import MESSAGE_TOKENS, DummyModel, Message
from vllm_sink.tools.bench.load import cache_config, first_token_ms, streams_on
from vllm_sink.tools.bench.report import Row, tokens_text
from vllm_sink.tools.bench.setups import WINDOW, Setups
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.server import Server

CACHE, MAX_SEQS = 512, 16
WARM_TURNS = 5
RECALL_TURNS, RECALL_MS = 20, 20
MIB = 2**20


class LongRequests:
    def __init__(self, model: DummyModel, servers: ExitStack) -> None:
        self._model = model
        self._servers = servers

    @cached_property
    def _server(self) -> Server:
        """The policy at its default limit, shared by the rows that need nothing else."""
        return self._servers.enter_context(chat_setups(self._model).sink().serve())

    def warm_turn(self, num_tokens: int) -> Iterator[Row]:
        turns = _turns(self._model, num_tokens, "chat")
        ours = _warm_turn_ms(self._server, turns)
        with chat_setups(self._model).window(MIN_DEFAULT_STREAM_LIMIT).serve() as server:
            theirs = _warm_turn_ms(server, turns)
        name = f"First token of a warm turn {tokens_text(num_tokens)} tokens into a chat"
        yield Row(name, ours, WINDOW, theirs, "ms", at_least=10, sooner=True)

    def recall(self, num_tokens: int) -> Iterator[Row]:
        """The API server's time, since that of the model goes to computing the note, not to finding it."""
        first, *warm = _turns(self._model, num_tokens, "recall", RECALL_TURNS)
        with chat_setups(self._model, MAX_SEQS, f"--kv-recall-tokens={CACHE // 4}").sink().serve() as server:
            servers = (server, self._server)
            for each in servers:
                first_token_ms(each, first)
            before = list(map(cpu_ms, servers))
            for turn, each in product(warm, servers):
                first_token_ms(each, turn)
            searching, plain = (
                (cpu_ms(each) - start) / len(warm) for each, start in zip(servers, before, strict=True)
            )
        name = f"API server time of a warm turn with recall, {tokens_text(num_tokens)} tokens into a chat"
        yield Row(name, searching, f"without, plus {RECALL_MS} ms", plain + RECALL_MS, "ms", at_most=1)

    def computed_tokens(self, num_tokens: int) -> Iterator[Row]:
        window = CACHE - Settings.sink_tokens
        bound = self._model.config["num_hidden_layers"] * (window - 1) + CACHE + rewind_margin(window)
        lengths = (bound + 1, 2 * bound + 7, num_tokens // 100, num_tokens // 10 + 15, num_tokens)
        most = max(_count_computed(self._server, self._model.token_ids(length, length)) for length in lengths)
        name = f"Most tokens computed for a cold prompt of up to {tokens_text(num_tokens)}"
        yield Row(name, most, "horizon + cache + margin", bound, "tokens", at_most=1)

    def huge_request(self, num_tokens: int) -> Iterator[Row]:
        name = f"one request of {tokens_text(num_tokens)} token ids"
        with chat_setups(self._model, max_seqs=2).sink(num_tokens + 16 * CACHE).serve() as server:
            usual_blocks = _blocks_held(server, self._model.token_ids(8 * CACHE, "usual"))
            blocks = _blocks_held(server, self._model.token_ids(num_tokens, "huge"))
        yield Row(
            f"KV blocks held, {name}",
            blocks,
            f"a {tokens_text(8 * CACHE)} prompt",
            usual_blocks,
            "blocks",
            at_most=1,
        )

    def limit_memory(self, max_seqs: int) -> Iterator[Row]:
        """Against the same server with the smallest limit."""
        setups, resident = chat_setups(self._model, max_seqs), []
        for limit in (CACHE, None):
            with setups.sink(limit).serve() as server:
                first_token_ms(server, self._model.token_ids(CACHE // 2, "limit"))
                resident.append(_resident_bytes(server) / MIB)
                logged = re.search(r"([\d,]+) MiB of host memory", server.log())
        if logged is None:
            raise UserError("The server did not log the host memory that its stream limit takes.")
        allowed = 4 * max_seqs * MIN_DEFAULT_STREAM_LIMIT / MIB
        name = (
            f"Host memory that the default stream limit adds, {max_seqs} sequences (logged: {logged[1]} MiB)"
        )
        yield Row(name, resident[1] - resident[0], "4 B x sequences x limit", allowed, "MiB", at_most=1)


def chat_setups(model: DummyModel, max_seqs: int = MAX_SEQS, *more_flags: str) -> Setups:
    flags = (
        f"--max-num-seqs={max_seqs}",
        "--max-num-batched-tokens=8192",
        f"--kv-cache-memory-bytes={64 * MIB}",
        *more_flags,
    )
    return Setups(model, CACHE, flags)


def _turns(
    model: DummyModel, num_tokens: int, seed: object, num_warm: int = WARM_TURNS
) -> list[list[Message]]:
    first = num_tokens // MESSAGE_TOKENS // 2 * 2
    chat = model.chat(first + 2 * num_warm, seed)
    return [chat[:end] for end in range(first, len(chat) + 1, 2)]


def _warm_turn_ms(server: Server, turns: list[list[Message]]) -> float:
    _, *warm = (first_token_ms(server, turn) for turn in turns)
    return median(warm)


def _blocks_held(server: Server, prompt: list[int]) -> int:
    """The most that a decoding stream holds, over enough steps to cross a block's edge."""
    config, usage = cache_config(server), 0.0
    with streams_on(server) as streams:
        streams.add([prompt], 8 * CACHE)
        start = now = streams.settle()
        while (now - start)["vllm:generation_tokens_total"] < 2 * int(config["block_size"]):
            now = server.metrics()
            usage = max(usage, now["vllm:kv_cache_usage_perc"])
    return round(usage * (int(config["num_gpu_blocks"]) - 1))


def _resident_bytes(server: Server) -> int:
    leader = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in (leader, *leader.children(recursive=True)))


def _count_computed(server: Server, prompt: list[int]) -> float:
    before = server.metrics()
    first_token_ms(server, prompt)
    return (server.metrics() - before)["vllm_sink_computed_prompt_tokens_total"]
