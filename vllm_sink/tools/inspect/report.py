"""The tables and the picture of an inspection."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from vllm_sink.tools.inspect.attention import Inspection
from vllm_sink.tools.output import drawing_if_possible, figure, percent_format, print_table, say


def print_tables(result: Inspection) -> None:
    sinks = result.sink_tokens
    say(
        f"{result.model} gives {fmean(layer.sink_mass for layer in result.layers):.1%} of its attention to "
        f"the first {sinks} of {result.num_tokens:,} tokens, and {result.mass_by_position[0]:.1%} to the "
        "very first.\n"
    )
    print_table(
        "Heads that depend most on the sinks",
        ["layer", "head", f"mass on the first {sinks}", "value norm against other tokens"],
        ([h.layer, h.head, f"{h.sink_mass:.1%}", f"{h.value_norm_ratio:.2f}x"] for h in result.sink_heads),
    )
    print_table(
        f"Layers that look furthest back, beyond the last {result.window:,} tokens",
        ["layer", "copying from there", "far mass", "mean distance"],
        (
            [layer.layer, f"{layer.far_copying:.1%}", f"{layer.far_mass:.1%}", f"{layer.mean_distance:,.0f}"]
            for layer in (result.layers[index] for index in result.far_layers)
        ),
    )
    if result.far_layers:
        layers = " ".join(map(str, sorted(result.far_layers)))
        say(f"Candidates to try with eval --recall: --kv-full-layers {layers}")


@drawing_if_possible
def draw(result: Inspection, path: Path) -> None:
    with figure(path, 10, 6.5) as drawing:
        panels = drawing.subplots(2, 2).flat
        for axes, panel in zip(panels, (_heat_map, _by_position, _value_norms, _reach), strict=True):
            panel(axes, result)
        drawing.suptitle(f"{Path(result.model).name}, {result.num_tokens:,} tokens")


def _heat_map(axes: Any, result: Inspection) -> None:
    image = axes.imshow(np.transpose(result.sink_mass), vmin=0, vmax=1, aspect="auto", cmap="magma")
    axes.figure.colorbar(image, format=percent_format())
    axes.set(title=f"Attention on the first {result.sink_tokens} tokens", ylabel="head")
    axes.locator_params("y", integer=True)
    _label_layers(axes)


def _by_position(axes: Any, result: Inspection) -> None:
    # The last window's tokens are seen only by close neighbours, which would show as a false rise.
    mass = result.mass_by_position[: -result.window]
    axes.loglog(range(1, len(mass) + 1), mass, ".", markersize=4)
    axes.set(title="Attention by position", xlabel="token, counted from 1", ylabel="mean weight received")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value * 100:g}%")


def _value_norms(axes: Any, result: Inspection) -> None:
    of_sinks = np.array([layer.value_norms_of_sinks for layer in result.layers])
    axes.plot(of_sinks[:, 0], label="first token")
    if result.sink_tokens > 1:
        axes.plot(of_sinks[:, 1:].mean(axis=1), label=f"next {result.sink_tokens - 1}")
    axes.plot([layer.value_norm_of_others for layer in result.layers], color="grey", label="other tokens")
    axes.set(title="Value norms", ylim=(0, None))
    axes.legend()
    _label_layers(axes)


def _reach(axes: Any, result: Inspection) -> None:
    numbers = range(len(result.layers))
    colours = ["tab:blue" if number in result.far_layers else "lightsteelblue" for number in numbers]
    copying = [layer.far_copying for layer in result.layers]
    axes.bar(numbers, copying, color=colours, label="copying, strongest head")
    axes.plot([layer.far_mass for layer in result.layers], ".", color="black", label="in all, mean of heads")
    axes.set_title(f"Attention beyond the last {result.window:,} tokens")
    axes.yaxis.set_major_formatter(percent_format())
    axes.margins(y=0.3)
    axes.legend(loc="upper right")
    _label_layers(axes)


def _label_layers(axes: Any) -> None:
    axes.set_xlabel("layer")
    axes.locator_params("x", integer=True)
