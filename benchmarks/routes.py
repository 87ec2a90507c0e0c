"""What requests that fit the cache cost the API server on each route, with the policy and without."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from vllm_sink.tools.bench.dummy import DummyModel, Message
from vllm_sink.tools.bench.report import Row
from vllm_sink.tools.bench.setups import MODEL_NAME, Setups
from vllm_sink.tools.server import Server

CACHE, CLIENTS, ROUNDS = 8192, 8, 4
FLAGS = (f"--max-num-batched-tokens={CACHE}", "--enable-auto-tool-choice", "--tool-call-parser=hermes")
CHAT = "/v1/chat/completions"

Body = dict[str, Any]


def short_requests(model: DummyModel, num_requests: int) -> Iterator[Row]:
    """Rounds alternate between the servers, after one that is not counted."""
    setups, per_round = Setups(model, CACHE, FLAGS), max(num_requests // ROUNDS, CLIENTS)
    with setups.sink().serve() as ours, setups.full(CACHE).serve() as theirs:
        for name, (path, body) in _cases(model).items():
            rounds = []
            for number in range(1 + ROUNDS):
                bodies = [body(model.text(20, (number, index))) for index in range(per_round)]
                rounds.append([_request_ms(server, path, bodies) for server in (ours, theirs)])
            policy, stock = (sum(times[1:]) / ROUNDS for times in zip(*rounds, strict=True))
            yield Row(f"API server time a request: {name}", policy, "stock", stock, "ms")


def _cases(model: DummyModel) -> dict[str, tuple[str, Callable[[str], Body]]]:
    """Each body ends in a new question."""
    brief, long, history = model.chat(1, 0, 32), model.chat(1, 1, 1500), model.chat(101, 2, 32)
    functions = [{"name": f"tool_{number}", "description": model.text(40, number)} for number in range(20)]
    tools = [{"type": "function", "function": function} for function in functions]

    def asked(messages: list[Message], question: str) -> list[Message]:
        return [*messages, {"role": "user", "content": question}]

    return {
        "completion": ("/v1/completions", lambda text: {"prompt": text}),
        "chat": (CHAT, lambda text: {"messages": asked(brief, text)}),
        "chat, streamed": (CHAT, lambda text: {"messages": asked(brief, text), "stream": True}),
        "chat with 20 tools": (CHAT, lambda text: {"messages": asked(brief, text), "tools": tools}),
        "chat with a 1,500-token pin": (CHAT, lambda text: {"messages": asked(long, text)}),
        "chat of 100 messages": (CHAT, lambda text: {"messages": asked(history, text)}),
        "Responses": ("/v1/responses", lambda text: {"input": asked(brief, text), "max_output_tokens": 1}),
        "Anthropic messages": (
            "/v1/messages",
            lambda text: {"system": brief[0]["content"], "messages": asked([], text)},
        ),
    }


def _request_ms(server: Server, path: str, bodies: list[Body]) -> float:
    def post(body: Body) -> None:
        common = {"model": MODEL_NAME, "max_tokens": 1, "temperature": 0}
        server.client.post(path, json=common | body).raise_for_status()

    before = cpu_ms(server)
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(post, bodies))
    return (cpu_ms(server) - before) / len(bodies)


def cpu_ms(server: Server) -> float:
    """Of the API server's process, so far."""
    return 1000 * sum(psutil.Process(server.process.pid).cpu_times()[:2])
