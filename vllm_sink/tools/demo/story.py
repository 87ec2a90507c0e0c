"""The text demo: a story that runs for several windows."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from vllm_sink.tools.demo.serving import BLOCK_SIZE, SINK_TOKENS, demo_server
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.output import console, say
from vllm_sink.tools.processes import has_gpu

if TYPE_CHECKING:
    import httpx

    from vllm_sink.tools.server import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 112
CPU_TOKENS, GPU_TOKENS = 480, 4000
TOKENS_PER_READING = 8
BAR_WIDTH = 40
OPENING = (
    "The Keeper of the Northern Light\n\nChapter One\n\n"
    "For thirty years Marit had climbed the lighthouse stairs each evening, and each morning she had "
    "written down the ships that passed. The island was small, the winters were long, and nothing ever "
    "came ashore but driftwood. Then, on the first night of the storm, she saw a little boat with a "
    "green lantern making straight for the rocks. She took her coat and"
)


@dataclass
class Stream:
    """The text so far, one piece a token, and the latest metrics read while it was being written."""

    pieces: list[str] = field(default_factory=list)
    tokens_seen: int = 0
    tokens_evicted: int = 0
    blocks_pinned: int = 0
    blocks_held: int = 0
    most_blocks_held: int = 0
    blocks_recycled: int = 0

    def update(self, metrics: Counter[str]) -> None:
        self.tokens_seen = int(metrics["vllm:prompt_tokens_total"] + metrics["vllm:generation_tokens_total"])
        self.tokens_evicted = int(metrics["vllm_sink_evicted_tokens_total"])
        self.blocks_recycled = int(metrics["vllm_sink_evicted_blocks_total"])
        # A finished stream holds nothing, and the last picture should still show it running.
        if window_blocks := int(metrics["vllm_sink_window_blocks"]):
            self.blocks_pinned = int(metrics["vllm_sink_pinned_blocks"])
            self.blocks_held = self.blocks_pinned + window_blocks
            self.most_blocks_held = max(self.most_blocks_held, self.blocks_held)

    @property
    def full_attention_blocks(self) -> int:
        return -(-self.tokens_seen // BLOCK_SIZE)


def run(args: argparse.Namespace) -> None:
    import httpx

    from vllm_sink.tools.server import failure_in

    with demo_server(args.model or MODEL, WINDOW, *args.vllm_flags) as server:
        try:
            stream = _show(server, args.tokens or (GPU_TOKENS if has_gpu() else CPU_TOKENS))
        except httpx.HTTPError as error:
            raise UserError(f"The server failed: {failure_in(server.log())}") from error
    say(
        f"\n{stream.tokens_seen:,} tokens went through a cache of {SINK_TOKENS} + {WINDOW}. The stream held "
        f"at most {stream.most_blocks_held} blocks and recycled {stream.blocks_recycled}; full attention "
        f"would hold {stream.full_attention_blocks}.\n"
        "Evicted text is forgotten: sinks keep the model fluent, they are not memory."
    )


def _show(server: "Server", num_tokens: int) -> Stream:
    stream = Stream(_opening_pieces(server.client))
    num_blocks = -(-(len(stream.pieces) + num_tokens) // BLOCK_SIZE)
    with Live(console=console, get_renderable=lambda: _picture(stream, num_blocks), refresh_per_second=12):
        for piece in _continue_story(server.client, num_tokens):
            stream.pieces.append(piece)
            if len(stream.pieces) % TOKENS_PER_READING == 0:
                stream.update(server.metrics())
                if not console.is_terminal and len(stream.pieces) % (4 * BLOCK_SIZE) == 0:
                    say(_figures(stream))
        stream.update(server.metrics())
    return stream


def _opening_pieces(client: "httpx.Client") -> list[str]:
    tokens = client.post("/tokenize", json={"prompt": OPENING}).raise_for_status().json()["tokens"]
    replies = (client.post("/detokenize", json={"tokens": [token]}).raise_for_status() for token in tokens)
    return [reply.json()["prompt"] for reply in replies]


def _continue_story(client: "httpx.Client", num_tokens: int) -> Iterator[str]:
    """One piece of text for each token; those that arrive together leave all their text to the last."""
    sampling = {"temperature": 0.8, "top_k": 40, "seed": 1, "ignore_eos": True, "max_tokens": num_tokens}
    request = {"prompt": OPENING, "stream": True, "return_token_ids": True, **sampling}
    with client.stream("POST", "/v1/completions", json=request) as response:
        if response.is_error:
            raise UserError(f"The server refused the request: {response.read().decode()}")
        for line in response.iter_lines():
            if not line.startswith("data: {"):
                continue
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                raise UserError(f"The server failed: {event['error']['message']}")
            for choice in event["choices"]:
                yield from [""] * (len(choice["token_ids"]) - 1) + [choice["text"]]


def _figures(stream: Stream) -> str:
    return (
        f"tokens seen {stream.tokens_seen:>4,}   evicted {stream.tokens_evicted:>4,}   "
        f"blocks held {stream.blocks_held:>2}   blocks recycled {stream.blocks_recycled:>2}"
    )


def _picture(stream: Stream, num_blocks: int) -> RenderableType:
    def bar(count: int, style: str) -> Text:
        return Text("█" * round(count * min(1, BAR_WIDTH / num_blocks)), style)

    pinned = stream.blocks_pinned
    bars = Table.grid(padding=(0, 1))
    bars.add_row("with sinks", bar(pinned, "green") + bar(stream.blocks_held - pinned, "cyan"))
    bars.add_row("full attention", bar(stream.full_attention_blocks, "red"))
    return Group("", _story(stream.pieces), "", Text(_figures(stream), "bold"), bars)


def _story(pieces: list[str]) -> Text:
    """What the model sees now, on one flowing line, so that the picture keeps its height."""
    pieces = [piece.replace("\n", " ") for piece in pieces]
    window_start = max(SINK_TOKENS, len(pieces) - WINDOW)
    gap = " [... forgotten ...] " if window_start > SINK_TOKENS else ""
    head, window = "".join(pieces[:SINK_TOKENS]), "".join(pieces[window_start:])
    return Text.assemble((head, "green"), (gap, "dim"), (window, "cyan"))
