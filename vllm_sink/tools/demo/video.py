"""The video demo: the recipe in `watch_video.py`, beside the blocks that its stream holds."""

import argparse
import itertools
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from vllm_sink.tools.demo.serving import BLOCK_SIZE, SINK_TOKENS, demo_server
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.output import say

if TYPE_CHECKING:
    from vllm_sink.tools.server import Server

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile, of 64 tokens, for each frame. The model's default is up to 17.
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
WINDOW, OTHER_MODELS_WINDOW = 240, 2032
SECONDS_APART, ANSWER_TOKENS = 1.0, 16
POLL_SECONDS = 0.25


def run(args: argparse.Namespace) -> None:
    import openai

    from vllm_sink.tools.demo import watch_video
    from vllm_sink.tools.server import failure_in

    frames = watch_video.frames_of(args.video, SECONDS_APART)
    # Read before the server starts, so that a bad file is reported at once.
    frames = itertools.chain([next(frames)], frames)
    model, question = args.model or MODEL, args.question or watch_video.QUESTION
    window = WINDOW if model == MODEL else OTHER_MODELS_WINDOW
    flags = ["--mm-processor-kwargs", json.dumps(ONE_TILE)] if model == MODEL else []
    with (
        TemporaryDirectory(prefix="vllm-sink-demo-") as folder,
        demo_server(
            model, window, *flags, f"--kv-session-store=sqlite:///{folder}/chats.db", *args.vllm_flags
        ) as server,
    ):
        key = server.client.headers.get("authorization", "unused").removeprefix("Bearer ")
        http_client = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http_client
        )
        answers = watch_video.watch(client, frames, question, max_output_tokens=ANSWER_TOKENS, temperature=0)
        try:
            num_frames, num_tokens, most_blocks = _show(server, answers, window)
        except openai.BadRequestError as error:
            raise UserError(
                f"The server refused a frame: {error.response.json()['error']['message']}"
            ) from None
        except openai.APIError as error:
            raise UserError(f"The server failed: {failure_in(server.log())}") from error
    say(
        f"\n{num_frames:,} frames and their answers, {num_tokens:,} tokens, went through a cache of "
        f"{SINK_TOKENS} + {window}. The stream held at most {most_blocks} blocks; full attention would hold "
        f"{-(-num_tokens // BLOCK_SIZE)}.\nEvicted frames are forgotten: the model sees only the latest."
    )


def _show(server: "Server", answers: Iterator[Any], window: int) -> tuple[int, int, int]:
    num_frames = num_tokens = most_blocks = 0
    with ThreadPoolExecutor(1) as asker:
        while True:
            # A stream holds blocks only while it is being answered, and a poll can miss that.
            asking = asker.submit(next, answers, None)
            while not wait([asking], POLL_SECONDS).done:
                metrics = server.metrics()
                blocks = metrics["vllm_sink_pinned_blocks"] + metrics["vllm_sink_window_blocks"]
                most_blocks = max(most_blocks, int(blocks))
            if (answer := asking.result()) is None:
                return num_frames, num_tokens, most_blocks
            name, response = answer
            usage, words = response.usage, " ".join(response.output_text.split())
            num_frames += 1
            num_tokens = usage.kv_evicted_tokens + min(usage.total_tokens, usage.kv_pinned_tokens + window)
            say(f"{name:>8}   evicted {usage.kv_evicted_tokens:>6,}   most blocks {most_blocks:>2}   {words}")
