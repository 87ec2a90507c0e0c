"""Replay a log under each window, again with a higher ceiling where pins need one, and choose among them."""

import argparse
import asyncio
import os
import shlex
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vllm_sink.cpu_mode import CPU_MODE_VARIABLE
from vllm_sink.policy import SETTINGS_KEY, SinkPolicy
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.importing import lasting_imports
from vllm_sink.tools.offline import server_arguments
from vllm_sink.tools.replay.records import Malformed, body_of, read_records

if TYPE_CHECKING:
    from vllm_sink.tools.replay.passes import Log
    from vllm_sink.tools.replay.tally import Row

SMALLEST_CACHE = 1024
# A raised ceiling is rounded up to this, since tomorrow's pins will differ a little.
CEILING_STEP = 256


@dataclass(frozen=True)
class Replay:
    model: str
    log: "Log"
    rows: list["Row"]
    max_failed: float
    min_unchanged: float
    chosen: "Row"
    meets_limits: bool
    """Otherwise no row does, and the chosen one comes closest."""
    flags: list[str]
    command: str


def replay(args: argparse.Namespace) -> Replay:
    model = _model(args)
    # The verdicts do not depend on the device, and a GPU that is serving should be left alone.
    os.environ[CPU_MODE_VARIABLE] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    arguments = server_arguments(model, ["--kv-policy", "sink", *args.vllm_flags])
    settings = arguments.additional_config[SETTINGS_KEY]
    if "window" in settings or settings["name"] != "sink":
        raise UserError("replay sets --kv-policy and --kv-window itself. Name the windows with --windows.")
    log, rows = _measure(args, arguments, may_raise_ceiling="max_sink_tokens" not in settings)
    chosen, meets_limits = choose(rows, log.turns, args.max_failed, args.min_unchanged)
    flags = [*args.vllm_flags, "--kv-policy", "sink", "--kv-window", str(chosen.window)]
    if chosen.is_ceiling_raised:
        flags += ["--kv-max-sink-tokens", str(chosen.max_sink_tokens)]
    command = shlex.join(["vllm", "serve", model, *flags])
    return Replay(model, log, rows, args.max_failed, args.min_unchanged, chosen, meets_limits, flags, command)


def choose(rows: list["Row"], num_turns: int, max_failed: float, min_unchanged: float) -> tuple["Row", bool]:
    """The row whose usual stream is smallest, of those that are within the limits or else closest to them."""

    def excess(row: "Row") -> tuple[float, float]:
        failed, unchanged = row.failed / num_turns, row.unchanged / num_turns
        return max(failed - max_failed, 0), max(min_unchanged - unchanged, 0)

    best = min(rows, key=lambda row: (excess(row), row.window + (row.median_pin or 0)))
    return best, not any(excess(best))


def default_windows(widest: SinkPolicy) -> list[int]:
    doubling = (SMALLEST_CACHE << power for power in range(widest.cache.bit_length()))
    windows = (cache - widest.sink_tokens for cache in doubling if cache < widest.cache)
    return [*(window for window in windows if window >= max(widest.recall_tokens, 1)), widest.window]


def _model(args: argparse.Namespace) -> str:
    """Also reports a missing or empty file before the slow imports."""
    with args.chats.open("rb") as raw:
        first = next(read_records(args.chats, raw, args.encoding), None)
    if first is None:
        raise UserError(f"{args.chats} has no chats in it.")
    if args.model:
        return args.model
    try:
        model = body_of(first.value).get("model")
    except Malformed as error:
        raise UserError(f"{args.chats}, {first.place}: {error}.") from None
    if not isinstance(model, str):
        raise UserError(f"The first chat of {args.chats} names no model. Add --model.")
    return model


def _measure(
    args: argparse.Namespace, arguments: argparse.Namespace, may_raise_ceiling: bool
) -> tuple["Log", list["Row"]]:
    with lasting_imports():
        from vllm_sink.tools.replay.frontend import Frontend
        from vllm_sink.tools.replay.passes import replay_log
        from vllm_sink.tools.replay.tally import summarize

    frontend = Frontend(arguments)
    policies = list(map(frontend.policy, sorted(set(args.windows or default_windows(frontend.widest)))))
    log, totals = asyncio.run(replay_log(args, frontend, policies, "Replaying"))
    if not log.turns:
        raise UserError(f"{args.chats} has no turn to replay. {' '.join(log.first_malformed[:1])}")
    rows = [summarize(policy, total, False) for policy, total in zip(policies, totals, strict=True)]
    raised = [
        replace(policy, max_sink_tokens=_rounded(row.needed_ceiling, frontend.widest.cache - policy.window))
        for policy, row in zip(policies, rows, strict=True)
        if may_raise_ceiling and row.needed_ceiling
    ]
    if raised:
        _, totals = asyncio.run(replay_log(args, frontend, raised, "With higher ceilings"))
        rows += [summarize(policy, total, True) for policy, total in zip(raised, totals, strict=True)]
    return log, sorted(rows, key=lambda row: (row.window, row.max_sink_tokens))


def _rounded(ceiling: int, most: int) -> int:
    return min(ceiling + -ceiling % CEILING_STEP, most)
