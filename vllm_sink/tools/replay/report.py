"""The tables of a replay, and the flags that it ends with."""

from typing import TYPE_CHECKING

from vllm_sink.tools.output import percent_text, print_table, say

if TYPE_CHECKING:
    from vllm_sink.tools.replay.sweep import Replay
    from vllm_sink.tools.replay.tally import Row


def print_replay(result: "Replay") -> None:
    log = result.log
    print_table(
        f"{_counted(log.turns, 'turn')} of {_counted(log.chats, 'chat')} on {result.model}",
        ["window", "pin\nceiling", "unchanged", "evicting", "cut", "refused", "ends\nearly"],
        (
            _settings(row)
            + [
                _share(n, log.turns)
                for n in (row.unchanged, row.evicting, row.cut, row.refused, row.ends_early)
            ]
            for row in result.rows
        ),
    )
    print_table(
        "Pinned tokens of the turns that are served, and why others are refused",
        ["window", "pin\nceiling", "median", "99%", "largest", "refusals"],
        (
            _settings(row)
            + ["-" if pin is None else f"{pin:,}" for pin in (row.median_pin, row.p99_pin, row.largest_pin)]
            + [", ".join(f"{count:,} {reason}" for reason, count in row.refused_by_reason.items()) or "-"]
            for row in result.rows
        ),
    )
    _print_notes(result)
    _print_choice(result)


def _settings(row: "Row") -> list[str]:
    return [f"{row.window:,}", f"{row.max_sink_tokens:,}{'*' if row.is_ceiling_raised else ' '}"]


def _print_notes(result: "Replay") -> None:
    log = result.log
    if any(row.is_ceiling_raised for row in result.rows):
        say("* Raised with --kv-max-sink-tokens, for pins that the default has no room for.")
    if log.media_parts:
        say(
            f"Left out {_counted(log.media_parts, 'media part')}. Their tokens are not counted, so those "
            "chats need a larger window and pin than is shown."
        )
    if log.without_turns:
        say(f"Left out {_counted(log.without_turns, 'chat')} with nothing to answer.")
    if log.malformed:
        say(f"Skipped {_counted(log.malformed, 'malformed chat')}, starting with:")
        for problem in log.first_malformed:
            say(f"  {problem}")


def _print_choice(result: "Replay") -> None:
    row, num_turns = result.chosen, result.log.turns
    limits = f"at most {percent_text(result.max_failed)} of turns refused or ending early"
    if result.min_unchanged:
        limits += f" and at least {percent_text(result.min_unchanged)} unchanged"
    if result.meets_limits:
        say(f"Window {row.window:,} is the smallest choice with {limits}.")
    else:
        say(
            f"No window has {limits}. The closest is {row.window:,}: {_share(row.failed, num_turns)} fail, "
            f"and {_share(row.unchanged, num_turns)} are unchanged."
        )
    if "overflow" in row.refused_by_reason:
        say("To shorten input that is too long, instead of refusing it, try: -- --kv-overflow clip")
    if forgetting := row.evicting + row.cut:
        say(
            f"In {_share(forgetting, num_turns)} of turns the model has forgotten earlier text. "
            "vllm-sink eval measures the cost in quality."
        )
    if row.needed_ceiling:
        say(f"Some refused turns would be served with --kv-max-sink-tokens {row.needed_ceiling}.")
    say(result.command)


def _share(count: int, total: int) -> str:
    """Rounding must not turn a few into none, or most into all."""
    if count in (0, total):
        return f"{count / total:.0%}"
    share = count / total
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
