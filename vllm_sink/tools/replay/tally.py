"""The outcomes of many turns under one policy, in memory that does not grow with their number."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from vllm_sink.policy import SinkPolicy
from vllm_sink.tools.replay.turns import Outcome


@dataclass(frozen=True)
class Row:
    """The counts are of turns, and the pins those of the turns that are served."""

    window: int
    max_sink_tokens: int
    is_ceiling_raised: bool
    unchanged: int
    evicting: int
    cut: int
    refused: int
    refused_by_reason: dict[str, int]
    ends_early: int
    median_pin: int | None
    p99_pin: int | None
    largest_pin: int | None
    needed_ceiling: int | None
    """It would serve some of the refused turns."""

    @property
    def failed(self) -> int:
        return self.refused + self.ends_early


def summarize(policy: SinkPolicy, outcomes: Counter[Outcome], is_ceiling_raised: bool) -> Row:
    verdicts: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    pins: Counter[int] = Counter()
    for outcome, count in outcomes.items():
        verdicts[outcome.verdict] += count
        if outcome.reason:
            reasons[outcome.reason] += count
        elif outcome.pin is not None:
            pins[outcome.pin] += count
    needed = [each.pin for each in outcomes if each.reason and (each.pin or 0) > policy.max_sink_tokens]
    return Row(
        window=policy.window,
        max_sink_tokens=policy.max_sink_tokens,
        is_ceiling_raised=is_ceiling_raised,
        unchanged=verdicts["unchanged"],
        evicting=verdicts["evicting"],
        cut=verdicts["cut"],
        refused=verdicts["refused"],
        refused_by_reason=dict(reasons.most_common()),
        ends_early=sum(count for outcome, count in outcomes.items() if outcome.ends_early),
        median_pin=_quantile(pins, 0.5),
        p99_pin=_quantile(pins, 0.99),
        largest_pin=max(pins, default=None),
        needed_ceiling=max(filter(None, needed), default=None),
    )


def _quantile(counts: Counter[int], share: float) -> int | None:
    values, wanted = sorted(counts), share * counts.total()
    totals = accumulate(counts[value] for value in values)
    return next((value for value, total in zip(values, totals, strict=True) if total >= wanted), None)
