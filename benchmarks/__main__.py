"""Measure what streams of millions of tokens cost outside the model, in CPU mode."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from vllm_sink.cpu_mode import CPU_MODE_VARIABLE
from vllm_sink.tools import arguments, cli
from vllm_sink.tools.bench import report
from vllm_sink.tools.bench.dummy import dummy_model
from vllm_sink.tools.bench.report import Row
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.output import note

# Just below the default stream limit.
CHAT_TOKENS = 10**6
# Each group of rows, with its size: tokens, turns, streams or requests.
SIZES = {
    "turn": CHAT_TOKENS,
    "recall": CHAT_TOKENS,
    "stored": CHAT_TOKENS,
    "screenshots": 2000,
    "horizon": CHAT_TOKENS,
    "huge": 2**24,
    "limit": 256,
    "output": 2**22,
    "waiting": 2**20,
    "scheduler": 256,
    "routes": 256,
}
MAX_SHRINK = 64


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    report.add_arguments(parser, "host", list(SIZES))
    parser.add_argument(
        "--shrink", type=arguments.positive, metavar="N", help=f"divide the sizes by N, up to {MAX_SHRINK}"
    )
    parser.set_defaults(run=run)
    return parser.parse_args(argv)


def run(args: argparse.Namespace) -> None:
    if args.shrink and args.shrink > MAX_SHRINK:
        raise UserError(f"--shrink goes up to {MAX_SHRINK}.")
    os.environ[CPU_MODE_VARIABLE] = "1"
    report.run_suite(args, "host", list(SIZES), measure)


def measure(args: argparse.Namespace, groups: list[str]) -> tuple[dict[str, Any], list[Row]]:
    # These import vLLM, which must find CPU mode set.
    from benchmarks import output_cost, routes, scheduling, screenshots, stored_chats
    from benchmarks.long_requests import LongRequests

    rows: list[Row] = []
    with dummy_model("tiny") as model, ExitStack() as servers:
        requests = LongRequests(model, servers)
        measures: dict[str, Callable[[int], Iterator[Row]]] = {
            "turn": requests.warm_turn,
            "recall": requests.recall,
            "stored": partial(stored_chats.stored_turn, model),
            "screenshots": screenshots.screenshot_turns,
            "horizon": requests.computed_tokens,
            "huge": requests.huge_request,
            "limit": requests.limit_memory,
            "output": partial(output_cost.late_token, model),
            "waiting": partial(scheduling.waiting_request, model),
            "scheduler": partial(scheduling.many_streams, model),
            "routes": partial(routes.short_requests, model),
        }
        for group in groups:
            note(f"Measuring {group}")
            for row in measures[group](SIZES[group] // (args.shrink or 1)):
                note(f"  {row.measure}: {row.ratio_text}")
                rows.append(row)
    return {"shrink": args.shrink}, rows


if __name__ == "__main__":
    sys.exit(cli.run(parse(sys.argv[1:])))
