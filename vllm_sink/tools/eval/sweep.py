"""What each window loses against full attention, and the smallest that stays within a stated loss."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_sink.tools.arguments import sink_flags
from vllm_sink.tools.eval.comparison import Difference, difference, perplexity
from vllm_sink.tools.eval.perplexity import Run


@dataclass(frozen=True)
class WindowResult:
    window: int
    streams: int | None
    perplexity: float | None
    loss: Difference
    is_within_loss: bool
    """The whole 95% interval is."""


@dataclass(frozen=True)
class FullAttention:
    num_tokens: int
    """The length of its streams."""
    streams: int | None
    perplexity: float | None


@dataclass(frozen=True)
class Sweep:
    max_loss: float
    windows: list[WindowResult]
    """Empty where full attention was left out, or ends before a window evicts."""
    full_attention: FullAttention | None
    recommended: str | None = None
    """The name of the sink count. It and the next two are None unless a window is within the loss."""
    recommended_window: int | None = None
    command: str | None = None


def judge(
    model: str, flags: Sequence[str], chosen: Run, runs: Mapping[int, Run], full: Run | None, max_loss: float
) -> Sweep:
    """All windows are judged on the same tokens: those at which even the largest has begun to evict."""
    if full is None:
        return Sweep(max_loss, [], None)
    sink_tokens = chosen.sink_tokens or 0
    start, stop = sink_tokens + max(runs), len(full.losses)
    windows = [
        WindowResult(window, run.streams, perplexity(run, full, start, stop), loss, loss.high <= max_loss)
        for window, run in sorted(runs.items())
        if (loss := difference(run, full, start))
    ]
    reference = FullAttention(stop + 1, full.streams, perplexity(full, full, start, stop))
    best = next((each.window for each in windows if each.is_within_loss), None)
    if best is None:
        return Sweep(max_loss, windows, reference)
    command = shlex.join(["vllm", "serve", model, *flags, *sink_flags(sink_tokens, best)])
    return Sweep(max_loss, windows, reference, chosen.name, best, command)
