"""Counts the requests that the server refuses."""

from typing import Any, Literal, get_args

Reason = Literal["pin_ceiling", "overflow", "stream_limit", "bad_argument", "unsupported"]

_counters: dict[tuple[str, str], Any] = {}


def export_refusals(model_name: str, family: Any) -> None:
    """Start every reason at zero, so that `increase()` sees the first refusal."""
    for reason in get_args(Reason):
        _counters[model_name, reason] = family.labels(model_name, reason)


def count_refusal(vllm_config: Any, reason: Reason) -> None:
    """Does nothing where stats are off."""
    if counter := _counters.get((vllm_config.model_config.served_model_name, reason)):
        counter.inc()
