"""A chat that the server stores in SQLite, as it grows tenfold, beside the same chat resent."""

import json
import time
from collections.abc import Iterator
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.long_requests import MAX_SEQS, MIB, WARM_TURNS, chat_setups
from vllm_sink.server.view.carry import MIN_STRIDE
from vllm_sink.tools.bench.dummy import MESSAGE_OVERHEAD, MESSAGE_TOKENS, DummyModel, Message
from vllm_sink.tools.bench.report import Row, tokens_text
from vllm_sink.tools.server import Server

GROWTH = 10
# A stored turn loads more and more, until part is left out again. These turns go through all of that.
STORED_TURNS = MIN_STRIDE // (2 * MESSAGE_TOKENS)
MESSAGES_TO_GROW_BY = 256
STREAMED = {"stream": True, "ignore_eos": True, "temperature": 0}
BEFORE_THE_MODEL = ("response.created", "response.in_progress")


class GrowingChat:
    def __init__(self, model: DummyModel, server: Server) -> None:
        self._model, self._server = model, server
        self._previous_id: str | None = None
        self._num_messages = 0

    def grow_to(self, num_tokens: int) -> None:
        while (missing := num_tokens // MESSAGE_TOKENS - self._num_messages) > 1:
            self._turn_ms(min(missing // 2 * 2, MESSAGES_TO_GROW_BY))

    def measure(self) -> tuple[float, float]:
        """A turn's time in milliseconds, and then the API server's memory in MiB."""
        times = [self._turn_ms(2) for _ in range(STORED_TURNS)]
        return median(times), psutil.Process(self._server.process.pid).memory_info().rss / MIB

    def _turn_ms(self, num_messages: int) -> float:
        numbers = range(self._num_messages, self._num_messages + num_messages)
        body = {"input": _messages(self._model, numbers), "previous_response_id": self._previous_id}
        milliseconds, last = _stream(self._server, "responses", **body, max_output_tokens=1)
        self._previous_id, self._num_messages = last["response"]["id"], numbers.stop
        return milliseconds


def stored_turn(model: DummyModel, num_tokens: int) -> Iterator[Row]:
    with (
        TemporaryDirectory(prefix="vllm-sink-bench-") as folder,
        chat_setups(model, MAX_SEQS, f"--kv-session-store=sqlite:///{folder}/db").sink().serve() as server,
    ):
        chat = GrowingChat(model, server)
        chat.grow_to(num_tokens)
        early_ms, early_mib = chat.measure()
        chat.grow_to(GROWTH * num_tokens)
        late_ms, late_mib = chat.measure()
        resent = _resent_ms(model, server, num_tokens)
    early, late = tokens_text(num_tokens), tokens_text(GROWTH * num_tokens)
    for route, resent_ms in resent.items():
        name = f"First token of a stored turn {early} tokens into a chat"
        yield Row(name, early_ms, f"resent to /v1/{route}", resent_ms, "ms", at_least=5, sooner=True)
    yield Row(f"First token of a stored turn at {late}", late_ms, f"at {early}", early_ms, "ms", at_most=1.2)
    yield Row(
        f"API server's memory at {late}, stored", late_mib, f"at {early}", early_mib, "MiB", at_most=1.2
    )


def _resent_ms(model: DummyModel, server: Server, num_tokens: int) -> dict[str, float]:
    first = num_tokens // MESSAGE_TOKENS // 2 * 2
    chat = _messages(model, range(first + 2 * WARM_TURNS))
    routes = {
        "responses": ("input", {"max_output_tokens": 1, "store": False, "cache_salt": "responses"}),
        "chat/completions": ("messages", {"max_tokens": 1, "cache_salt": "chat"}),
    }
    medians = {}
    for route, (field, options) in routes.items():
        ends = range(first, len(chat) + 1, 2)
        _, *warm = (_stream(server, route, **{field: chat[:end]}, **options)[0] for end in ends)
        medians[route] = median(warm)
    return medians


def _messages(model: DummyModel, numbers: range) -> list[Message]:
    """A system prompt, then user and assistant in turn."""
    roles = ["system" if number == 0 else ("assistant", "user")[number % 2] for number in numbers]
    texts = (model.text(MESSAGE_TOKENS - MESSAGE_OVERHEAD, number) for number in numbers)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def _stream(server: Server, route: str, **body: Any) -> tuple[float, Any]:
    """Milliseconds until the answer's first token, and the stream's last event."""
    content, headers = json.dumps(body | STREAMED).encode(), {"content-type": "application/json"}
    events, start = [], time.perf_counter()
    with server.client.stream("POST", f"/v1/{route}", content=content, headers=headers) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                events.append((1000 * (time.perf_counter() - start), json.loads(line.removeprefix("data:"))))
    return next(ms for ms, event in events if event.get("type") not in BEFORE_THE_MODEL), events[-1][1]
