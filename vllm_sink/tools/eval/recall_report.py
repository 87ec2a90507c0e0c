"""The table and the picture of a recall measurement."""

from itertools import cycle
from pathlib import Path
from typing import Any

from vllm_sink.tools.eval.recall import Recall
from vllm_sink.tools.output import drawing_if_possible, figure, percent_format, print_table, say


def print_tables(result: Recall) -> None:
    print_table(
        f"Facts recalled, and the probability of the code: {result.model}, window {result.window:,}",
        ["tokens back", "an unpinned fact is", *(series.name for series in result.series)],
        (
            [f"{points[0].distance:,}", "in the window" if points[0].place == "window" else "evicted"]
            + [f"{round(p.recalled * result.trials)}/{result.trials}  {p.probability:.2f}" for p in points]
            for points in zip(*(series.points for series in result.series), strict=True)
        ),
    )
    say("Sinks are not memory: an evicted fact is forgotten. Pin what must stay, or widen the window.")


@drawing_if_possible
def draw(result: Recall, path: Path) -> None:
    with figure(path, 10, 3.6) as drawing:
        recalled, probability = drawing.subplots(1, 2, sharey=True)
        _draw_panel(recalled, result, "recalled", "Facts recalled")
        drawing.legend(loc="outside lower center", ncols=4)
        _draw_panel(probability, result, "probability", "Probability of the right code")
        drawing.suptitle(f"{Path(result.model).name}, window of {result.window:,} tokens")


def _draw_panel(axes: Any, result: Recall, measure: str, title: str) -> None:
    for series, style in zip(result.series, cycle(["o-", "s--", "^:"])):
        distances = [point.distance for point in series.points]
        axes.plot(distances, [getattr(point, measure) for point in series.points], style, label=series.name)
    axes.axvspan(0, result.window, color="0.93", label="the window")
    axes.set(title=title, xlabel="tokens from the fact to the answer", xlim=(0, None), ylim=(-0.04, 1.04))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(percent_format())
