"""Measure CPU mode beside llama.cpp's server, on the same weights, while both evict from the same cache."""

import argparse
import itertools
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.streaming_speed import NUM_STREAMS, Speeds, measure_speeds
from vllm_sink.cpu_mode import CPU_MODE_VARIABLE
from vllm_sink.tools import arguments, cli
from vllm_sink.tools.bench import report
from vllm_sink.tools.bench.report import Row
from vllm_sink.tools.demo import story
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.loading import load_tokenizer, quiet_libraries
from vllm_sink.tools.output import note
from vllm_sink.tools.server import Server, launch_program, serve, serving

SUITE = "llama.cpp"
SINK_TOKENS = 16
# A prompt leaves so much of the cache free, because llama.cpp refuses one that does not fit.
ROOM = 24
MIN_CACHE = 256
PROMPT_SPACING = 101
TEXT = Path(__file__).parents[1] / "LICENSE"
TARGETS = {"Prefill": 2, "One stream": 1, f"{NUM_STREAMS} streams": 2}
SETUPS = ("float32", "float32 --flash-attn off", "bfloat16")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_cpp", description=__doc__)
    parser.add_argument("--model", default=story.MODEL, help="a SmolLM2 model (default: %(default)s)")
    parser.add_argument(
        "--llama-server", default="llama-server", metavar="PROGRAM", help="default: on the PATH"
    )
    parser.add_argument(
        "--setups",
        nargs="+",
        default=SETUPS,
        metavar="SETUP",
        help="each a dtype for llama.cpp's weights, and then any flags for it (default: %(default)s)",
    )
    sizes = {
        "--cache": (1024, "tokens that a stream keeps"),
        "--tokens": (50, "tokens that a stream generates"),
        "--repeats": (3, "runs of the lone stream"),
    }
    for flag, (default, meaning) in sizes.items():
        parser.add_argument(
            flag,
            type=arguments.positive,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    arguments.add_json(parser)
    arguments.add_plot(parser, f"bench-{SUITE}.png")
    parser.set_defaults(run=run)
    return parser.parse_args(argv)


def run(args: argparse.Namespace) -> None:
    if shutil.which(args.llama_server) is None:
        raise UserError(
            f"There is no program {args.llama_server}. Install llama.cpp, or give --llama-server."
        )
    if args.tokens <= ROOM or args.cache < MIN_CACHE:
        raise UserError(f"To evict, --tokens must be over {ROOM}, and --cache at least {MIN_CACHE}.")
    os.environ[CPU_MODE_VARIABLE] = "1"
    quiet_libraries()
    token_ids = load_tokenizer(args.model).encode(TEXT.read_text())

    def measure(name: str, starting: AbstractContextManager[Server]) -> Speeds:
        note(f"Measuring {name}")
        with starting as server:
            speeds = measure_speeds(server, _prompts(token_ids, args.cache - ROOM), args.tokens, args.repeats)
            # llama.cpp names the instruction sets that it was built for.
            notes = re.findall(r"system_info: (.*)", server.log())
        note("  ".join(["", *map("{}: {:.1f} tokens/s.".format, TARGETS, speeds), *notes]))
        return speeds

    theirs = {setup: measure(f"llama.cpp, {setup}", _llama_server(args, setup)) for setup in args.setups}
    flags = arguments.sink_flags(SINK_TOKENS, args.cache - SINK_TOKENS)
    ours = measure("CPU mode", serve(args.model, *flags))
    report.publish(args, SUITE, {"model": args.model, "cache": args.cache}, compare(ours, theirs))


def compare(ours: Speeds, theirs: Mapping[str, Speeds]) -> list[Row]:
    """Each row is against whichever of llama.cpp's set-ups did best in it."""
    rows = []
    for index, (measure, target) in enumerate(TARGETS.items()):
        best, setup = max((speeds[index], setup) for setup, speeds in theirs.items())
        rows.append(Row(measure, ours[index], f"llama.cpp, {setup}", best, "tokens/s", at_least=target))
    return rows


def _prompts(token_ids: list[int], length: int) -> Iterator[list[int]]:
    """Each begins elsewhere in the text, so that no cache helps."""
    for start in itertools.count(step=PROMPT_SPACING):
        yield list(itertools.islice(itertools.cycle(token_ids), start, start + length))


@contextmanager
def _llama_server(args: argparse.Namespace, setup: str) -> Iterator[Server]:
    from benchmarks.gguf_file import write_gguf

    dtype, *flags = shlex.split(setup) or [""]
    sizes = ["--parallel", NUM_STREAMS, "--ctx-size", NUM_STREAMS * args.cache, "--keep", SINK_TOKENS]
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(args.model, dtype, path := Path(folder, "model.gguf"))
        command = ["--model", str(path), "--context-shift", *map(str, sizes), *flags]
        with serving("llama-server", partial(launch_program, [args.llama_server]), command, {}) as server:
            yield server


if __name__ == "__main__":
    sys.exit(cli.run(parse(sys.argv[1:])))
