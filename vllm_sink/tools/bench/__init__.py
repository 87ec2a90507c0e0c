"""Measure the policy beside stock vLLM, on dummy weights.

It compares the policy with full attention, a sliding window and cutting the history in the client, on this
machine's GPU or else in CPU mode.
"""

import argparse
from dataclasses import replace
from typing import Any

from vllm_sink.tools import arguments
from vllm_sink.tools.bench import report
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.processes import has_gpu

GROUPS = {
    "serving": ("decode", "prefill", "capacity", "short", "pin", "shared", "mixed", "chat", "parked", "cold"),
}
CACHE_STEP = 256
GPU_DEFAULTS: dict[str, Any] = {"model": "llama-3-8b", "cache": 4096, "batches": (1, 16, 88)}
CPU_DEFAULTS: dict[str, Any] = {"model": "tiny", "cache": 256, "batches": (1, 4, 8)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", choices=GROUPS, default="serving", help="default: serving")
    report.add_arguments(parser, "serving", GROUPS["serving"])
    serving = parser.add_argument_group("serving")
    serving.add_argument(
        "--model",
        metavar="SHAPE",
        help="llama-3-8b (the default on a GPU), tiny (in CPU mode), a config.json, or a model's folder or "
        "name; only its config is read",
    )
    serving.add_argument(
        "--cache",
        type=arguments.positive,
        metavar="TOKENS",
        help="pin plus window; all lengths follow it (default: 4096 on a GPU, 256 in CPU mode)",
    )
    serving.add_argument(
        "--batches",
        type=arguments.positive,
        nargs="+",
        metavar="SIZE",
        help="batch sizes of the decode rows (default: 1 16 88 on a GPU, 1 4 8 in CPU mode)",
    )
    arguments.add_vllm_flags(parser)


def run(args: argparse.Namespace) -> None:
    _check(args)
    report.run_suite(args, args.suite, GROUPS[args.suite], _run_serving)


def _check(args: argparse.Namespace) -> None:
    if args.cache and args.cache % CACHE_STEP:
        raise UserError(f"--cache must be a multiple of {CACHE_STEP}, not {args.cache}.")


def _run_serving(args: argparse.Namespace, groups: list[str]) -> tuple[dict[str, Any], list[report.Row]]:
    from vllm_sink.tools.bench import serving
    from vllm_sink.tools.bench.dummy import dummy_model

    defaults = GPU_DEFAULTS if has_gpu() else CPU_DEFAULTS
    name, cache, batches = (getattr(args, key) or default for key, default in defaults.items())
    with dummy_model(name) as model:
        rows = serving.measure(model, cache, batches, args.vllm_flags, groups)
    if not has_gpu() or (name, cache) != (GPU_DEFAULTS["model"], GPU_DEFAULTS["cache"]):
        # The targets are set for the default shape and cache on a GPU.
        rows = [replace(row, at_most=None, at_least=None) for row in rows]
    return {"model": name, "cache": cache, "flags": args.vllm_flags}, rows
