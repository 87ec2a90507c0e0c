"""What the policy and very long streams cost outside the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from vllm_sink.tools.bench import output_cost, routes, scheduling
from vllm_sink.tools.bench.dummy import dummy_model
from vllm_sink.tools.bench.long_requests import LongRequests
from vllm_sink.tools.bench.report import Row
from vllm_sink.tools.output import note

# Just below the default stream limit.
CHAT_TOKENS = 10**6


def measure(groups: Sequence[str], shrink: int) -> list[Row]:
    rows: list[Row] = []
    with dummy_model("tiny") as model, ExitStack() as servers:
        requests = LongRequests(model, servers)
        measures: dict[str, tuple[Callable[[int], Iterator[Row]], int]] = {
            "turn": (requests.warm_turn, CHAT_TOKENS),
            "neighbours": (requests.short_beside_long, CHAT_TOKENS),
            "horizon": (requests.computed_tokens, CHAT_TOKENS),
            "huge": (requests.huge_request, 2**24),
            "limit": (requests.limit_memory, 256),
            "output": (partial(output_cost.late_token, model), 2**22),
            "waiting": (partial(scheduling.waiting_request, model), 2**20),
            "scheduler": (partial(scheduling.many_streams, model), 256),
            "routes": (partial(routes.short_requests, model), 256),
        }
        for group in groups:
            note(f"Measuring {group}")
            function, size = measures[group]
            for row in function(size // shrink):
                note(f"  {row.measure}: {row.ratio_text}")
                rows.append(row)
    return rows
