"""The tables and the picture of a perplexity comparison."""

from pathlib import Path
from typing import Any

import numpy as np

from vllm_sink.tools.eval.comparison import Comparison, PolicyResult
from vllm_sink.tools.eval.sweep import Sweep
from vllm_sink.tools.eval.sweep_report import draw_windows
from vllm_sink.tools.output import drawing_if_possible, figure, percent_format, print_table, say


def print_tables(result: Comparison) -> None:
    print_table(
        f"Perplexity by position: {result.model}, cache {result.cache:,}",
        ["up to\ntoken", *(policy.name.replace(" ", "\n") for policy in result.policies)],
        (
            [f"{min(start + result.span, result.num_tokens):,}"]
            + [_number(policy, policy.by_span[row]) for policy in result.policies]
            for row, start in enumerate(range(0, result.num_tokens - 1, result.span))
        ),
    )
    print_table(
        f"After the cache has filled, against {result.baseline} on the same tokens",
        ["policy", "perplexity", "difference", "95% interval", "tokens"],
        ([policy.name, _number(policy, policy.perplexity), *_gap(policy)] for policy in result.policies),
    )
    if any(policy.estimated for policy in result.policies):
        say("~ Estimated from a sample of windows.")


def _number(policy: PolicyResult, perplexity: float | None) -> str:
    return "-" if perplexity is None else f"{'~' if policy.estimated else ''}{perplexity:.2f}"


def _gap(policy: PolicyResult) -> list[str]:
    gap = policy.difference
    if gap is None:
        return ["-"] * 3
    return [f"{gap.change:+.2%}", f"{gap.low:+.2%} to {gap.high:+.2%}", f"{gap.num_tokens:,}"]


@drawing_if_possible
def draw(result: Comparison, sweep: Sweep, path: Path) -> None:
    num_rows = 2 if sweep.windows else 1
    with figure(path, 10, 4 * num_rows) as drawing:
        *above, below = drawing.subfigures(num_rows, squeeze=False)[:, 0]
        for panel in above:
            draw_windows(panel.subplots(), sweep)
        curves, gaps = below.subplots(1, 2, width_ratios=[5, 2])
        _draw_curves(curves, result)
        _draw_gaps(gaps, result)
        below.legend(loc="outside lower center", ncols=min(len(result.policies), 7), fontsize=9)


def _colour(policy: PolicyResult, result: Comparison) -> Any:
    from matplotlib import colormaps

    if policy.sink_tokens is None:
        return "tab:orange" if policy.estimated else "black"
    counts = [other.sink_tokens for other in result.policies if other.sink_tokens]
    if policy.sink_tokens == 0:
        return "tab:red"
    return colormaps["winter_r"]((counts.index(policy.sink_tokens) + 1) / len(counts))


def _draw_curves(axes: Any, result: Comparison) -> None:
    from matplotlib.ticker import LogFormatter

    starts: np.ndarray = np.arange(0, result.num_tokens - 1, result.curve_step)
    middles = (starts + np.minimum(starts + result.curve_step, result.num_tokens)) / 2
    for policy in result.policies:
        style = "." if policy.estimated else "--" if policy.sink_tokens is None else "-"
        values = np.array(policy.curve, float)
        axes.plot(middles, values, style, color=_colour(policy, result), label=policy.name)
    axes.axvline(result.cache, color="grey", linewidth=0.8, linestyle=":")
    axes.annotate(" eviction starts", (result.cache, 0.02), xycoords=("data", "axes fraction"), color="grey")
    axes.set_title(f"{Path(result.model).name}, cache of {result.cache:,} tokens")
    axes.set(xlabel="position in the stream", ylabel="perplexity (lower is better)")
    axes.set_xlim(0, result.num_tokens)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    # Without sinks, some models are a thousand times worse.
    low, high = axes.get_ylim()
    if high > 5 * low:
        axes.set_yscale("log")
        # The default labels are written as mathematics, which these figures do not parse.
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))


def _draw_gaps(axes: Any, result: Comparison) -> None:
    for row, policy in enumerate(result.policies):
        if gap := policy.difference:
            error = [[gap.change - gap.low], [gap.high - gap.change]]
            axes.errorbar(gap.change, row, xerr=error, fmt="o", color=_colour(policy, result), markersize=4)
            label = {"xytext": (6, 0), "textcoords": "offset points", "va": "center", "fontsize": 9}
            axes.annotate(f"{gap.change:+.1%}", (max(gap.high, 0), row), **label)
        elif policy.name == result.baseline:
            axes.plot(0, row, "o", color=_colour(policy, result), markersize=4)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(result.policies)), [policy.name for policy in result.policies])
    axes.set_ylim(len(result.policies) - 0.5, -0.7)
    left, right = axes.get_xlim()
    axes.set_xlim(left, right + 0.3 * (right - left))
    axes.xaxis.set_major_formatter(percent_format())
    axes.set(title=f"Against {result.baseline}", xlabel="perplexity, 95% interval")
