"""The policy's options for one request: `vllm_xargs` over HTTP, `SamplingParams.extra_args` offline."""

import difflib
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from vllm_sink.policy import OVERFLOW_MODES, PIN_ARG, PIN_MODES, PolicyError, Settings, flag_for, is_count
from vllm_sink.server.recall.history import History
from vllm_sink.server.view.chat import Chat

PIN_MODE_ARG = "kv_pin"
OVERFLOW_ARG = "kv_overflow"
RECALL_ARG = "kv_recall_tokens"
OPTION_NAMES = (PIN_ARG, PIN_MODE_ARG, OVERFLOW_ARG, RECALL_ARG)

_SERVER_FLAGS = {flag[2:].replace("-", "_"): flag for flag in (flag_for(f.name) for f in fields(Settings))}


@dataclass(frozen=True)
class RequestOptions:
    """None means "as the server is set"."""

    sink_tokens: int | None = None
    pin: str | None = None
    overflow: str | None = None
    recall_tokens: int | None = None
    scores_prompt: bool = False
    """Prompt logprobs are wanted, so every token's context matters and not only the answer's."""
    num_left_out: int = 0
    """Messages of a stored chat that were not loaded."""
    history_of: Callable[[Chat], History] | None = None
    """What recall searches, where that is more than the request's messages."""
    read_media: Callable[[str], str] | None = None
    """The data that a stored chat keeps under a digest."""

    @classmethod
    def parse(
        cls, extra_args: Mapping[str, Any] | None, ceiling: int, window: int, scores_prompt: bool
    ) -> Self:
        given = extra_args or {}
        for name in given:
            _check_name(name)
        return cls(
            _count(given, PIN_ARG, ceiling + window, "--kv-max-sink-tokens plus --kv-window"),
            _choice(given, PIN_MODE_ARG, PIN_MODES),
            _choice(given, OVERFLOW_ARG, OVERFLOW_MODES),
            _count(given, RECALL_ARG, window, "--kv-window"),
            scores_prompt,
        )


def with_pin(extra_args: Mapping[str, Any] | None, pin: int) -> dict[str, Any]:
    """A copy in which the pin is settled: a count, with no mode left to raise it."""
    others = {name: value for name, value in (extra_args or {}).items() if name != PIN_MODE_ARG}
    return {**others, PIN_ARG: pin}


def _count(given: Mapping[str, Any], name: str, most: int, cause: str) -> int | None:
    value = given.get(name)
    if value is None or (is_count(value) and value <= most):
        return value
    raise PolicyError(f"{name} must be an integer from 0 to {most} ({cause}), not {reprlib.repr(value)}.")


def _choice(given: Mapping[str, Any], name: str, choices: tuple[str, ...]) -> str | None:
    value = given.get(name)
    if value is None or (isinstance(value, str) and value in choices):
        return value
    raise PolicyError(f"{name} must be one of {', '.join(choices)}, not {reprlib.repr(value)}.")


def _check_name(name: object) -> None:
    """Other plugins' arguments pass. A near miss of ours would otherwise lose a pin in silence."""
    if name in OPTION_NAMES or not isinstance(name, str):
        return
    spelling = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
    if spelling in _SERVER_FLAGS and spelling not in OPTION_NAMES:
        raise PolicyError(
            f"{name} cannot be set for one request. Start the server with {_SERVER_FLAGS[spelling]}."
        )
    for option in OPTION_NAMES:
        has_its_stem = spelling.startswith("_".join(option.split("_")[:2]))
        is_close = spelling.startswith("kv") and difflib.get_close_matches(spelling, [option], cutoff=0.8)
        if has_its_stem or is_close or f"kv_{spelling}" == option:
            raise PolicyError(f"Unknown option {name}. Did you mean {option}?")
