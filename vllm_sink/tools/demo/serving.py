"""The demo's server."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vllm_sink.tools import arguments
from vllm_sink.tools.output import note, say, status_console
from vllm_sink.tools.processes import has_gpu

if TYPE_CHECKING:
    from vllm_sink.tools.server import Server

SINK_TOKENS, BLOCK_SIZE = 16, 16


@contextmanager
def demo_server(model: str, window: int, *more_flags: str) -> Iterator["Server"]:
    from vllm_sink.tools.server import serve

    flags = [*arguments.sink_flags(SINK_TOKENS, window), "--block-size", str(BLOCK_SIZE)]
    # One stream needs few CUDA graphs, which shortens start-up.
    flags += ["--max-num-seqs", "1", *more_flags]
    say("$ " + shlex.join(["vllm", "serve", model, *flags]))
    note(f"Starting {'on the GPU' if has_gpu() else 'in CPU mode'}. The first run downloads the model.")
    with status_console.status("Waiting for the server") as waiting, serve(model, *flags) as server:
        waiting.stop()
        yield server
