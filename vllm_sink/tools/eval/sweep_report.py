"""The table, the plot and the recommendation of a sweep of windows."""

from typing import Any

from vllm_sink.tools.eval.sweep import Sweep
from vllm_sink.tools.output import percent_format, percent_text, print_table, say


def print_windows(sweep: Sweep) -> None:
    if not (sweep.windows and (full := sweep.full_attention)):
        return
    rows = [
        [
            f"{each.window:,}",
            f"{each.streams:,}",
            f"{each.perplexity:.2f}",
            f"{each.loss.change:+.2%}",
            f"{each.loss.low:+.2%} to {each.loss.high:+.2%}",
            "yes" if each.is_within_loss else "no",
        ]
        for each in sweep.windows
    ]
    print_table(
        f"Windows against full attention, on the last {sweep.windows[0].loss.num_tokens:,} "
        f"of its {full.num_tokens:,} tokens",
        ["window", "streams", "perplexity", "loss", "95% interval", f"within {percent_text(sweep.max_loss)}"],
        [*rows, ["full attention", f"{full.streams:,}", f"{full.perplexity:.2f}", "", "", ""]],
    )
    say("Streams are those that fit this machine's KV cache. For another GPU, see vllm-sink plan.")


def print_recommendation(sweep: Sweep) -> None:
    bound = f"within {percent_text(sweep.max_loss)} of full attention's perplexity"
    if sweep.command:
        say(f"Recommended: window {sweep.recommended_window:,}, the smallest measured that is {bound}.")
        say("Text that leaves the window is forgotten.")
        say(sweep.command)
    elif sweep.windows:
        closest = min(sweep.windows, key=lambda each: each.loss.high)
        say(
            f"No recommendation: no window is shown to be {bound}. The closest, {closest.window:,}, loses "
            f"{closest.loss.change:.1%}, and may lose {closest.loss.high:.1%}. Try larger --windows or more "
            "text, or accept more with --max-loss."
        )
    elif sweep.full_attention:
        say("No recommendation: full attention ends too soon after this cache fills. Try a smaller --cache.")
    else:
        say("No recommendation: the loss is measured against full attention, which was left out.")


def draw_windows(axes: Any, sweep: Sweep) -> None:
    from matplotlib.ticker import NullLocator

    assert sweep.full_attention
    points = [("full attention", sweep.full_attention.streams, 0.0)]
    points += [(f"window {each.window:,}", each.streams, each.loss.change) for each in sweep.windows[::-1]]
    _, streams, losses = zip(*points, strict=True)
    axes.plot(streams, losses, color="lightgrey")
    axes.plot(streams[0], 0, "s", color="black")
    for each in sweep.windows:
        loss, colour = each.loss, "tab:green" if each.is_within_loss else "tab:red"
        error = [[loss.change - loss.low], [loss.high - loss.change]]
        axes.errorbar(each.streams, loss.change, yerr=error, fmt="o", color=colour)
    for label, *place in points:
        axes.annotate(label, place, xytext=(7, -11), textcoords="offset points", fontsize=9)
    axes.axhline(sweep.max_loss, color="grey", linewidth=0.8, linestyle="--")
    limit = f"--max-loss {percent_text(sweep.max_loss)}"
    axes.annotate(
        limit, (0.01, sweep.max_loss), xycoords=("axes fraction", "data"), va="bottom", color="grey"
    )
    axes.set_xscale("log")
    axes.margins(0.12)
    axes.set_xticks(streams, [f"{count:,}" for count in streams])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(percent_format())
    axes.set(
        title="Quality against streams that fit",
        xlabel="streams in this machine's KV cache",
        ylabel="perplexity above full attention's, 95% interval",
    )
