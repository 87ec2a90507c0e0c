"""One pass over a log: every turn of every chat, under each of some policies."""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from vllm_sink.policy import SinkPolicy
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.output import progress_bars
from vllm_sink.tools.replay.chats import read_chat
from vllm_sink.tools.replay.frontend import Frontend
from vllm_sink.tools.replay.records import Malformed, Record, read_records
from vllm_sink.tools.replay.turns import Outcome, Trial, replay_chat

MAX_NAMED_MALFORMED = 10


@dataclass
class Log:
    chats: int = 0
    turns: int = 0
    media_parts: int = 0
    """Left out, so their tokens are not counted."""
    without_turns: int = 0
    malformed: int = 0
    first_malformed: list[str] = field(default_factory=list)


async def replay_log(
    args: argparse.Namespace, frontend: Frontend, policies: Sequence[SinkPolicy], label: str
) -> tuple[Log, list[Counter[Outcome]]]:
    log, trials = Log(), [Trial(frontend, policy) for policy in policies]
    totals: list[Counter[Outcome]] = [Counter() for _ in trials]
    with args.chats.open("rb") as raw, progress_bars(transient=True) as bars:
        bar = bars.add_task(label, total=args.chats.stat().st_size)
        for record in islice(read_records(args.chats, raw, args.encoding), args.max_chats):
            try:
                chat = read_chat(record.value, args.last_turn_only)
                # A chat counts whole or not at all.
                turns = [outcomes async for outcomes in replay_chat(frontend, trials, chat)] if chat else []
            except Malformed as error:
                _note_malformed(args, log, record, error)
                continue
            log.chats += bool(turns)
            log.without_turns += not turns
            log.turns += len(turns)
            log.media_parts += chat.num_media if chat else 0
            for total, outcomes in zip(totals, zip(*turns, strict=True), strict=False):
                total.update(outcomes)
            bars.update(bar, completed=raw.tell())
    return log, totals


def _note_malformed(args: argparse.Namespace, log: Log, record: Record, error: Malformed) -> None:
    problem = f"{record.place}: {str(error).rstrip('.')}."
    if not args.skip_malformed:
        raise UserError(f"{args.chats}, {problem} To go on past such chats, add --skip-malformed.") from None
    log.malformed += 1
    if log.malformed <= MAX_NAMED_MALFORMED:
        log.first_malformed.append(problem)
