"""Runs a suite of benchmarks, and reports its figures against their baselines as a table, JSON and a plot."""

import argparse
import logging
import os
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm_sink.tools import arguments, output
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.processes import has_gpu, vllm_environment

VERDICTS = {True: "met", False: "MISSED", None: ""}
COLORS = {True: "tab:green", False: "tab:red", None: "tab:gray"}


@dataclass(frozen=True)
class Row:
    measure: str
    value: float
    against: str
    baseline: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    sooner: bool = False
    """Whether the ratio is the baseline's time over the policy's, not the other way round."""

    @property
    def ratio(self) -> float:
        return self.baseline / self.value if self.sooner else self.value / self.baseline

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.ratio <= self.at_most
        return None if self.at_least is None else self.ratio >= self.at_least

    @property
    def ratio_text(self) -> str:
        return f"{_number(self.ratio)}x" + (" sooner" if self.sooner else "")

    @property
    def target_text(self) -> str:
        if self.at_most is not None:
            return f"≤ {self.at_most:g}x"
        return "" if self.at_least is None else f"≥ {self.at_least:g}x"


Measure = Callable[[argparse.Namespace, list[str]], tuple[dict[str, Any], list[Row]]]


def add_arguments(parser: argparse.ArgumentParser, suite: str, groups: Sequence[str]) -> None:
    parser.add_argument(
        "--rows", nargs="+", metavar="GROUP", help=f"measure only these ({', '.join(groups)})"
    )
    arguments.add_json(parser)
    arguments.add_plot(parser, f"bench-{suite}.png")


def run_suite(args: argparse.Namespace, suite: str, groups: Sequence[str], measure: Measure) -> None:
    """`measure(args, groups)` gives the setting to print in the title, and the rows."""
    if unknown := set(args.rows or ()) - set(groups):
        raise UserError(f"The {suite} suite has no rows named {min(unknown)}. It has {', '.join(groups)}.")
    if not has_gpu():
        # More threads would contend with the API server and the client, and the figures would scatter.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.update(vllm_environment())
    # Parts of vLLM run in this process, and log and print.
    logging.disable(logging.WARNING)
    with redirect_stdout(sys.stderr):
        setting, rows = measure(args, [group for group in groups if group in (args.rows or groups)])
    publish(args, suite, setting, rows)


def publish(args: argparse.Namespace, suite: str, setting: dict[str, Any], rows: list[Row]) -> None:
    setting = {"suite": suite, "hardware": hardware(), **setting}
    title = ", ".join(f"{key}: {value}" for key, value in setting.items() if value)
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        print_rows(title, rows)
    if args.json:
        output.print_json(as_json(setting, rows))
    plot_rows(args.plot or Path(f"bench-{suite}.png"), title, rows)


def tokens_text(num_tokens: int) -> str:
    """4096 as 4k, 100000 as 100k, 2**22 as 4M."""
    for suffix, size in (("M", 2**20), ("M", 10**6), ("k", 10**3), ("k", 2**10)):
        if num_tokens % size == 0:
            return f"{num_tokens // size}{suffix}"
    return f"{num_tokens:,}"


def hardware() -> str:
    if has_gpu():
        import torch

        return torch.cuda.get_device_name()
    return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, CPU mode"


def as_json(setting: dict[str, Any], rows: list[Row]) -> dict[str, Any]:
    versions = {name: version(name) for name in ("vllm-sink", "vllm")}
    results = [asdict(row) | {"ratio": row.ratio, "met": row.met} for row in rows]
    return setting | {"versions": versions, "rows": results}


def print_rows(title: str, rows: list[Row]) -> None:
    cells = (
        (
            row.measure,
            f"{_number(row.value)} {row.unit}",
            f"{_number(row.baseline)} ({row.against})",
            row.ratio_text,
            f"{row.target_text} {VERDICTS[row.met]}",
        )
        for row in rows
    )
    output.print_table(title, ("Measure", "Policy", "Baseline", "Ratio", "Target"), cells)


@output.drawing_if_possible
def plot_rows(path: Path, title: str, rows: list[Row]) -> None:
    with output.figure(path, 12, 1.2 + 0.35 * len(rows)) as figure:
        figure.suptitle(title)
        axes = figure.subplots()
        for line, row in enumerate(rows):
            target = row.at_most or row.at_least
            axes.plot([1, row.ratio], [line, line], "-o", markevery=[1], color=COLORS[row.met])
            axes.annotate(row.ratio_text, (row.ratio, line), xytext=(4, 4), textcoords="offset points")
            axes.plot(target or [], line if target else [], "k|", markersize=14)
        axes.axvline(1, color="lightgray", zorder=0)
        axes.set_yticks(range(len(rows)), [f"{row.measure}, against {row.against}" for row in rows])
        axes.set(xscale="log", xlabel="Ratio (the bar marks the target)", ylim=(len(rows) - 0.5, -0.8))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.margins(x=0.25)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
