"""Measure the policy beside stock vLLM, on dummy weights.

The suite `serving` compares it with full attention, a sliding window and cutting the history in the client,
on this machine's GPU or else in CPU mode. The suite `host` measures what streams of millions of tokens cost
outside the model, always in CPU mode.
"""

import argparse
import logging
import os
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_sink.cpu.environment import CPU_MODE_VARIABLE
from vllm_sink.tools import arguments, output
from vllm_sink.tools.bench import report
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.processes import has_gpu, vllm_environment

GROUPS = {
    "serving": ("decode", "prefill", "capacity", "short", "pin", "chat", "cold"),
    "host": ("turn", "neighbours", "horizon", "huge", "limit", "output", "waiting", "scheduler", "routes"),
}
CACHE_STEP, MAX_SHRINK = 256, 64
GPU_DEFAULTS: dict[str, Any] = {"model": "llama-3-8b", "cache": 4096, "batches": (1, 16, 88)}
CPU_DEFAULTS: dict[str, Any] = {"model": "tiny", "cache": 256, "batches": (1, 4, 8)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", choices=GROUPS, default="serving", help="default: serving")
    listing = "; ".join(f"{suite}: {', '.join(groups)}" for suite, groups in GROUPS.items())
    parser.add_argument("--rows", nargs="+", metavar="GROUP", help=f"measure only these ({listing})")
    arguments.add_json(parser)
    arguments.add_plot(parser, "bench-SUITE.png")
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
    parser.add_argument_group("host").add_argument(
        "--shrink", type=arguments.positive, metavar="N", help=f"divide the sizes by N, up to {MAX_SHRINK}"
    )
    arguments.add_vllm_flags(parser)


def run(args: argparse.Namespace) -> None:
    _check(args)
    groups = [group for group in GROUPS[args.suite] if group in (args.rows or GROUPS[args.suite])]
    if args.suite == "host":
        os.environ[CPU_MODE_VARIABLE] = "1"
    if not has_gpu():
        # More threads would contend with the API server and the client, and the figures would scatter.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.update(vllm_environment())
    # Parts of vLLM run in this process, and log and print.
    logging.disable(logging.WARNING)
    with redirect_stdout(sys.stderr):
        setting, rows = (_run_host if args.suite == "host" else _run_serving)(args, groups)
    setting = {"suite": args.suite, "hardware": report.hardware(), **setting}
    title = ", ".join(f"{key}: {value}" for key, value in setting.items() if value)
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        report.print_rows(title, rows)
    if args.json:
        output.print_json(report.as_json(setting, rows))
    report.plot_rows(args.plot or Path(f"bench-{args.suite}.png"), title, rows)


def _check(args: argparse.Namespace) -> None:
    if unknown := set(args.rows or ()) - set(GROUPS[args.suite]):
        known = ", ".join(GROUPS[args.suite])
        raise UserError(f"The {args.suite} suite has no rows named {min(unknown)}. It has {known}.")
    if args.suite == "host" and (args.model or args.cache or args.batches or args.vllm_flags):
        raise UserError("--model, --cache, --batches and flags for vLLM belong to the serving suite.")
    if args.shrink and (args.suite != "host" or args.shrink > MAX_SHRINK):
        raise UserError(f"--shrink belongs to the host suite, and goes up to {MAX_SHRINK}.")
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


def _run_host(args: argparse.Namespace, groups: list[str]) -> tuple[dict[str, Any], list[report.Row]]:
    from vllm_sink.tools.bench import host

    return {"shrink": args.shrink}, host.measure(groups, args.shrink or 1)
