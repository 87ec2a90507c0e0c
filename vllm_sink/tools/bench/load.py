"""Load on a server, and what it measures."""

import http.client
import io
import json
import re
import select
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from vllm_sink.policy import PIN_ARG
from vllm_sink.tools.bench.dummy import Message
from vllm_sink.tools.bench.setups import MODEL_NAME
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.server import Server, failure_in

POLL_SECONDS, IDLE_SECONDS = 0.05, 0.3
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
STARTED, GENERATED = "vllm:time_to_first_token_seconds_count", "vllm:generation_tokens_total"
TOKEN_GAP = "vllm:inter_token_latency_seconds"


class Call:
    """A request whose body is ready beforehand, so that the client's own work stays out of the figures."""

    def __init__(
        self, server: Server, prompt: list[int] | list[Message], max_tokens: int = 1, pin: int | None = None
    ) -> None:
        is_chat = isinstance(prompt[0], dict)
        body: dict[str, Any] = {"messages" if is_chat else "prompt": prompt, "max_tokens": max_tokens}
        body |= {} if pin is None else {"vllm_xargs": {PIN_ARG: pin}}
        self._path = "/v1/chat/completions" if is_chat else "/v1/completions"
        self._body = json.dumps(body | {"ignore_eos": True, "temperature": 0}, separators=(",", ":")).encode()
        self._headers = {**server.client.headers, "content-type": "application/json"}
        self._connection = http.client.HTTPConnection(server.client.base_url.netloc.decode())
        self._server = server

    def send(self) -> "Call":
        self._start = time.perf_counter()
        self._connection.request("POST", self._path, self._body, self._headers)
        return self

    def has_answer(self) -> bool:
        return bool(select.select([self._connection.sock], [], [], 0)[0])

    def milliseconds(self) -> float:
        """Wait for the answer; the time since `send`."""
        response = self._connection.getresponse()
        answer, elapsed = response.read().decode(), time.perf_counter() - self._start
        self.close()
        if response.status != 200:
            cause = answer if response.status < 500 else failure_in(self._server.log())
            raise UserError(f"A benchmark request failed: {cause}")
        return 1000 * elapsed

    def close(self) -> None:
        """vLLM aborts a request whose client has gone."""
        self._connection.close()


def first_token_ms(server: Server, prompt: list[int] | list[Message]) -> float:
    return Call(server, prompt).send().milliseconds()


def empty_cache(server: Server, host_too: bool) -> None:
    """vLLM declines while the last request's blocks are still held."""
    path = f"/reset_prefix_cache?reset_external={host_too}"
    while not server.client.post(path).raise_for_status().json()["success"]:
        time.sleep(POLL_SECONDS)
    # Let the copies to the host end, as they do while a user reads an answer.
    time.sleep(IDLE_SECONDS)


@dataclass(frozen=True)
class Decoding:
    streams: float
    step_ms: float
    tokens_per_second: float
    generated: float
    """Tokens that a stream had generated, averaged over the streams and the steps."""


class Streams:
    """Requests that go on decoding. The server's own metrics time them, so the client does nothing."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._calls: list[Call] = []
        self._before = server.metrics()

    def add(self, prompts: Iterable[list[int]], max_tokens: int, pin: int | None = None) -> None:
        self._calls += (Call(self._server, prompt, max_tokens, pin).send() for prompt in prompts)

    def close(self) -> None:
        while self._calls:
            self._calls.pop().close()

    def measure(self, midpoint: int) -> Decoding:
        """Time the steps on both sides of the one at which a stream has generated `midpoint` tokens.

        Under full attention each step is slower than the last, so their mean is that of the midpoint.
        """
        before, start = self.settle(), time.perf_counter()
        streams = before[RUNNING]
        first = (before[GENERATED] - self._before[GENERATED]) / streams
        num_steps = max(2 * (midpoint - first), midpoint)
        while (after := self._metrics())[GENERATED] - before[GENERATED] < num_steps * streams:
            time.sleep(POLL_SECONDS)
        elapsed, change = time.perf_counter() - start, after - before
        step = change[f"{TOKEN_GAP}_sum"] / change[f"{TOKEN_GAP}_count"]
        generated = first + change[GENERATED] / streams / 2
        return Decoding(min(streams, after[RUNNING]), 1000 * step, change[GENERATED] / elapsed, generated)

    def settle(self) -> Counter[str]:
        """Wait until all have arrived, none is in prefill, and several steps have admitted no other."""
        since = now = self._metrics()
        while True:
            has_arrived = now[RUNNING] + now[WAITING] == len(self._calls)
            is_decoding = now[STARTED] - self._before[STARTED] >= now[RUNNING]
            if not (has_arrived and is_decoding and now[STARTED] == since[STARTED]):
                since = now
            elif now[GENERATED] - since[GENERATED] >= 4 * now[RUNNING]:
                return now
            time.sleep(POLL_SECONDS)
            now = self._metrics()

    def _metrics(self) -> Counter[str]:
        for call in filter(Call.has_answer, self._calls):
            call.milliseconds()
            raise UserError("A stream ended before it was measured. Use a larger model or --cache.")
        return self._server.metrics()


@contextmanager
def streams_on(server: Server) -> Iterator[Streams]:
    streams = Streams(server)
    try:
        yield streams
    finally:
        streams.close()
    streams.settle()


def cache_config(server: Server) -> dict[str, str]:
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return next(family.samples[0].labels for family in families if family.name == "vllm:cache_config_info")


def attention_backend(server: Server) -> str:
    """From vLLM's table of layers. Triton's, which serves every layer, sorts last if a model mixes two."""
    return max(re.findall(r"attention +\| +\d+ \| (\w+)", server.log()))


def bench_serve(server: Server, tokenizer: str, **options: int) -> dict[str, Any]:
    """The result of `vllm bench serve` on random prompts, run here to save its start-up."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += [f"--base-url={server.url}", f"--model={MODEL_NAME}", f"--tokenizer={tokenizer}"]
    flags += ["--dataset-name=random", "--temperature=0", "--percentile-metrics=e2el", "--disable-tqdm"]
    if key := server.client.headers.get("authorization"):
        flags += ["--header", f"Authorization={key}"]
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    with redirect_stdout(io.StringIO()):
        result = serve.main(parser.parse_args(flags))
    if result["failed"]:
        raise UserError(f"{result['failed']} requests of vllm bench serve failed: {failure_in(server.log())}")
    return result
