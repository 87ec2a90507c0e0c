"""A chat of 720p screenshots, stored and resent. The model has SmolVLM's processor and tiny dummy layers."""

import io
import json
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import count, islice
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pybase64
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoProcessor

from benchmarks.long_requests import CACHE, MIB, WARM_TURNS
from benchmarks.routes import cpu_ms
from vllm_sink.policy import Settings
from vllm_sink.tools.arguments import sink_flags
from vllm_sink.tools.bench.report import Row
from vllm_sink.tools.bench.setups import FULL, Setup
from vllm_sink.tools.demo.video import MODEL, ONE_TILE
from vllm_sink.tools.server import Server

# The late turn is this many times as far into the chat as the early one.
GROWTH = 20
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
FLAGS = (
    "--load-format=dummy",
    f"--kv-cache-memory-bytes={64 * MIB}",
    "--max-num-seqs=4",
    f"--mm-processor-kwargs={json.dumps(ONE_TILE)}",
)


class Cost(NamedTuple):
    host_ms: float
    """The API server's CPU time."""
    answer_ms: float


def screenshot_turns(num_turns: int) -> Iterator[Row]:
    early = max(num_turns // GROWTH, 2)
    with TemporaryDirectory(prefix="vllm-sink-bench-") as folder:
        _write_model(folder)
        with _serve_sink(folder, "old") as old, _serve_sink(folder, "young") as young:
            late, soon = _side_by_side([(old, num_turns), (young, early)], early)
            with Setup(f"stock vLLM with {FULL}", folder, FLAGS).serve() as stock:
                ours, theirs = (_resent_ms(server, early // 2) for server in (young, stock))
    name, against = f"turn {num_turns:,} of a stored chat of screenshots", f"turn {early}"
    yield Row(f"API server time of {name}", late.host_ms, against, soon.host_ms, "ms", at_most=1.2)
    yield Row(f"Answer to {name}", late.answer_ms, against, soon.answer_ms, "ms", at_most=1.2)
    yield Row(f"A turn that resends {early // 2} screenshots", ours, FULL, theirs, "ms", sooner=True)


def _serve_sink(model: str, store_name: str) -> AbstractContextManager[Server]:
    policy = sink_flags(Settings.sink_tokens, CACHE - Settings.sink_tokens)
    store = f"--kv-session-store=sqlite:///{model}/{store_name}.db"
    return Setup("the sink policy", model, (*FLAGS, *policy, store)).serve()


def _side_by_side(chats: Sequence[tuple[Server, int]], num_timed: int) -> list[Cost]:
    """The mean cost of the turns around each server's given one, so that cold turns count too.

    The servers take turns, because a machine's speed drifts over the minutes that a long chat takes.
    """
    turns = [_stored_turns(server) for server, _ in chats]
    for each, (_, middle) in zip(turns, chats, strict=True):
        deque(islice(each, middle - num_timed // 2), maxlen=0)
    timed = islice(zip(*turns, strict=True), num_timed)
    return [Cost(*map(mean, zip(*costs, strict=True))) for costs in zip(*timed, strict=True)]


def _write_model(folder: str) -> None:
    config = AutoConfig.from_pretrained(MODEL)
    config.text_config.update(TINY | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 32})
    config.vision_config.update(TINY | {"num_hidden_layers": 1})
    config.save_pretrained(folder)
    AutoProcessor.from_pretrained(MODEL).save_pretrained(folder)


def _stored_turns(server: Server) -> Iterator[Cost]:
    previous_id = None
    for number in count():
        before = cpu_ms(server)
        milliseconds, response = _answer(server, input=[_shown(number)], previous_response_id=previous_id)
        previous_id = response["id"]
        yield Cost(cpu_ms(server) - before, milliseconds)


def _resent_ms(server: Server, num_screenshots: int) -> float:
    reply = {"role": "assistant", "content": "Click."}
    chat = [message for n in range(num_screenshots + WARM_TURNS) for message in (_shown(-1 - n), reply)]
    ends = range(2 * num_screenshots - 1, len(chat), 2)
    _, *warm = (_answer(server, input=chat[:end], store=False)[0] for end in ends)
    return median(warm)


def _answer(server: Server, **body: Any) -> tuple[float, Any]:
    content = json.dumps(body | {"max_output_tokens": 1, "temperature": 0}).encode()
    start = time.perf_counter()
    response = server.client.post(
        "/v1/responses", content=content, headers={"content-type": "application/json"}
    )
    return 1000 * (time.perf_counter() - start), response.raise_for_status().json()


def _shown(number: int) -> dict[str, Any]:
    screen, file = _page().copy(), io.BytesIO()
    ImageDraw.Draw(screen).text((20, 0), f"Step {number}", "red")
    screen.save(file, "PNG", compress_level=1)
    url = "data:image/png;base64," + pybase64.b64encode_as_string(file.getvalue())
    image = {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"role": "user", "content": [image, {"type": "input_text", "text": "What next?"}]}


@cache
def _page() -> Image.Image:
    page, chance = Image.new("RGB", (1280, 720), "white"), random.Random(0)
    lines = ("".join(chance.choices("abcdefghijklmnopqrstuvwxyz     ", k=120)) for _ in range(30))
    ImageDraw.Draw(page).multiline_text((20, 20), "\n".join(lines), "black", spacing=12)
    return page
