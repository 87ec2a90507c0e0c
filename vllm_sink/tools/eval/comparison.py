"""From losses to perplexities, paired differences and the best sink count."""

import math
from dataclasses import dataclass

import numpy as np

from vllm_sink.policy import Settings
from vllm_sink.tools.eval.perplexity import MIN_COMPARED_TOKENS, Run

NUM_BATCHES = 32
# The 97.5th percentile of Student's t with NUM_BATCHES - 1 degrees of freedom.
T_QUANTILE = 2.0395
CURVE_POINTS_PER_SPAN = 4


@dataclass(frozen=True)
class Difference:
    """The relative change in perplexity on the same tokens, with its 95% confidence interval."""

    change: float
    low: float
    high: float
    num_tokens: int


@dataclass(frozen=True)
class PolicyResult:
    name: str
    sink_tokens: int | None
    window: int | None
    estimated: bool
    """Its perplexities are the baseline's, scaled by the difference on its sample."""
    perplexity: float | None
    """Over the positions after the cache has filled. None if the run ends before the text does."""
    difference: Difference | None
    by_span: list[float | None]
    curve: list[float | None]


@dataclass(frozen=True)
class Comparison:
    model: str
    cache: int
    num_tokens: int
    span: int
    curve_step: int
    policies: list[PolicyResult]
    baseline: str
    """The policy with the best sink count, which the others are compared with."""


def compare(model: str, cache: int, runs: list[Run], span: int | None) -> Comparison:
    chosen = choose_sinks(runs, cache)
    num_positions = len(chosen.losses)
    span = span or default_span(num_positions + 1)
    step = max(1, span // CURVE_POINTS_PER_SPAN)
    policies = [
        PolicyResult(
            name=run.name,
            sink_tokens=run.sink_tokens,
            window=None if run.sink_tokens is None else cache - run.sink_tokens,
            estimated=run.positions is not None,
            perplexity=perplexity(run, chosen, cache, num_positions),
            difference=None if run is chosen else difference(run, chosen, cache),
            by_span=_by_position(run, chosen, span),
            curve=_by_position(run, chosen, step),
        )
        for run in runs
    ]
    return Comparison(model, cache, num_positions + 1, span, step, policies, chosen.name)


def default_span(num_tokens: int) -> int:
    """4,096 tokens, or the nearest power of two that gives 4 to 32 rows."""
    most = 2 ** math.floor(math.log2(num_tokens / 4))
    least = 2 ** math.ceil(math.log2(num_tokens / 32))
    return min(max(4096, least), most)


def choose_sinks(runs: list[Run], cache: int) -> Run:
    """The server's default, unless it is measurably worse than the best; then the best."""
    policies = [run for run in runs if run.sink_tokens is not None]
    best = min(policies, key=lambda run: _mean(run.losses[cache:]))
    default = next((run for run in policies if run.sink_tokens == Settings.sink_tokens), best)
    gap = difference(default, best, cache)
    return best if gap and gap.low > 0 else default


def difference(run: Run, baseline: Run, start: int) -> Difference | None:
    """By batch means: neighbouring tokens are correlated, long stretches of text hardly are."""
    own, other = _paired(run, baseline, start, len(baseline.losses))
    if len(own) < MIN_COMPARED_TOKENS:
        return None
    batches = zip(np.array_split(own, NUM_BATCHES), np.array_split(other, NUM_BATCHES), strict=True)
    spread = np.std([_mean(first) - _mean(second) for first, second in batches], ddof=1)
    gap, margin = _mean(own) - _mean(other), T_QUANTILE * spread / math.sqrt(NUM_BATCHES)
    return Difference(math.expm1(gap), math.expm1(gap - margin), math.expm1(gap + margin), len(own))


def perplexity(run: Run, baseline: Run, start: int, stop: int) -> float | None:
    """A sample's own mean would mostly tell which tokens it drew, so its gap to the baseline is used."""
    own, other = _paired(run, baseline, start, stop)
    whole = baseline.losses[start:stop]
    # Full attention ends two positions short of the trained length, which does not spoil a span.
    if not len(own) or (run.positions is None and len(own) < len(whole) - 2):
        return None
    return math.exp(_mean(own) + (0 if run.positions is None else _mean(whole) - _mean(other)))


def _by_position(run: Run, baseline: Run, step: int) -> list[float | None]:
    return [perplexity(run, baseline, start, start + step) for start in range(0, len(baseline.losses), step)]


def _paired(run: Run, baseline: Run, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    if run.positions is None:
        own = run.losses[start:stop]
        return own, baseline.losses[start : start + len(own)]
    inside = (start <= run.positions) & (run.positions < stop)
    return run.losses[inside], baseline.losses[run.positions[inside]]


def _mean(losses: np.ndarray) -> float:
    return float(losses.mean(dtype=np.float64))
