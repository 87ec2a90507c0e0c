"""Counts what the API server does with requests. Where stats are off, counting does nothing."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

Reason = Literal["pin_ceiling", "overflow", "stream_limit", "bad_argument", "unsupported", "too_large"]
Event = Literal["evicted", "cut", "clipped"]

_counters: dict[tuple[str, str], Any] = {}


def export_request_counts(model_name: str, refusals: Any, events: Mapping[str, Any]) -> None:
    """Start every series at zero, so that `increase()` sees its first request."""
    for reason in get_args(Reason):
        _counters[model_name, reason] = refusals.labels(model_name, reason)
    for event in get_args(Event):
        _counters[model_name, event] = events[event].labels(model_name)


def count_refusal(vllm_config: Any, reason: Reason) -> None:
    _count(vllm_config, reason)


def count_request(vllm_config: Any, event: Event) -> None:
    _count(vllm_config, event)


def _count(vllm_config: Any, key: Reason | Event) -> None:
    if counter := _counters.get((vllm_config.model_config.served_model_name, key)):
        counter.inc()
