"""The policy beside stock vLLM on one device: which servers run which workload, and the rows that result."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from vllm_sink.tools.bench.dummy import DummyModel
from vllm_sink.tools.bench.load import attention_backend
from vllm_sink.tools.bench.report import Row, tokens_text
from vllm_sink.tools.bench.setups import FULL, SHARED_PIN_CACHES, WINDOW, Setup, Setups
from vllm_sink.tools.bench.workloads import (
    CHAT_MESSAGES,
    COLD_LENGTH,
    MAX_STREAMS,
    MESSAGES_PER_CACHE,
    MIXED_LENGTH,
    SHORT_STREAMS,
    STREAM_LENGTHS,
    Step,
    Workloads,
)
from vllm_sink.tools.output import note
from vllm_sink.tools.processes import has_gpu
from vllm_sink.tools.server import ServerExited

CUTTING = "client-side cutting"
# In CPU mode, a pool that holds one of the longest streams under full attention.
CPU_POOL_CACHES = 48

# By the name of the server.
Results = dict[str, Any]


def _against_ceiling(measure: str, ours: Step, theirs: Step, at_most: float | None = None) -> Row:
    against = f"{FULL} over {theirs.length:,.0f} tokens"
    return Row(measure, ours.milliseconds, against, theirs.milliseconds, "ms", at_most)


def _decode_rows(results: Results, cache: int) -> Iterator[Row]:
    for batch, ours in sorted(results["sink"].items()):
        measure = f"Decode step, batch {batch}"
        yield _against_ceiling(measure, ours, results["full"][batch], at_most=1.02)
        yield Row(
            measure, ours.milliseconds, WINDOW, results["window"][batch].milliseconds, "ms", at_most=1.02
        )


def _prefill_rows(results: Results, cache: int) -> Iterator[Row]:
    yield Row("Prefill throughput", results["sink"], WINDOW, results["window"], "tokens/s", at_least=0.97)


def _capacity_rows(results: Results, cache: int) -> Iterator[Row]:
    for (length, ours), speed, held in zip(results["sink"].items(), (6, 24), (None, 30), strict=True):
        theirs, where = results["full"][length], f"at {tokens_text(length)} tokens"
        speeds = (ours.tokens_per_second, FULL, theirs.tokens_per_second)
        yield Row(f"Decode throughput, pool full, {where}", *speeds, "tokens/s", at_least=speed)
        yield Row(f"Streams held {where}", ours.streams, FULL, theirs.streams, "streams", at_least=held)


def _short_rows(results: Results, cache: int) -> Iterator[Row]:
    yield Row("Requests shorter than the cache", results["sink"], FULL, results["full"], "ms", at_most=1.02)


def _pin_rows(results: Results, cache: int) -> Iterator[Row]:
    for batch, ours in sorted(results["pin"].items()):
        measure = f"Decode step with a {cache // 2:,}-token pin, batch {batch}"
        short_pin = results["sink"][batch].milliseconds
        yield Row(measure, ours.milliseconds, "a 16-token pin", short_pin, "ms", at_most=1.05)


def _shared_rows(results: Results, cache: int) -> Iterator[Row]:
    for batch, ours in sorted(results["sink"].items()):
        measure = f"Decode step with a shared {SHARED_PIN_CACHES * cache:,}-token pin, batch {batch}"
        yield _against_ceiling(measure, ours, results["full"][batch])


def _mixed_rows(results: Results, cache: int) -> Iterator[Row]:
    measure = (
        f"Decode step, one {tokens_text(MIXED_LENGTH * cache)}-token stream among {SHORT_STREAMS} short ones"
    )
    yield _against_ceiling(measure, results["sink"], results["full"])


def _into_the_chat(cache: int) -> str:
    return f"{tokens_text(CHAT_MESSAGES * (cache // MESSAGES_PER_CACHE) // 1000 * 1000)} tokens into a chat"


def _chat_rows(results: Results, cache: int) -> Iterator[Row]:
    (cold, warm), (_, cut) = results["sink"], results["full"]
    where = _into_the_chat(cache)
    yield Row(f"First token of a warm turn {where}", warm, CUTTING, cut, "ms", at_least=3, sooner=True)
    yield Row(f"First token of a cold turn {where}", cold, CUTTING, cut, "ms", sooner=True)


def _parked_rows(results: Results, cache: int) -> Iterator[Row]:
    if "parking" in results:
        (loaded, computed), measure = (
            results["parking"],
            f"First token of a parked turn {_into_the_chat(cache)}",
        )
        yield Row(measure, loaded, "computing it again", computed, "ms", at_least=10, sooner=True)


def _cold_rows(results: Results, cache: int) -> Iterator[Row]:
    measure = f"First token of a cold {tokens_text(COLD_LENGTH * cache)}-token prompt"
    yield Row(measure, results["sink"], WINDOW, results["window"], "ms", at_least=25, sooner=True)


# A group of rows: its workload, the servers that run it, and how the results are compared.
GROUPS: dict[str, tuple[str, tuple[str, ...], Callable[[Results, int], Iterator[Row]]]] = {
    "decode": ("decode", ("sink", "full", "window"), _decode_rows),
    "prefill": ("prefill", ("sink", "window"), _prefill_rows),
    "capacity": ("capacity", ("sink", "full"), _capacity_rows),
    "short": ("short", ("sink", "full"), _short_rows),
    "pin": ("decode", ("sink", "pin"), _pin_rows),
    "shared": ("shared", ("sink", "full"), _shared_rows),
    "mixed": ("mixed", ("sink", "full"), _mixed_rows),
    "chat": ("chat", ("sink", "full"), _chat_rows),
    "parked": ("parked", ("parking",), _parked_rows),
    "cold": ("cold", ("sink", "window"), _cold_rows),
}


def measure(
    model: DummyModel, cache: int, batches: Sequence[int], flags: Sequence[str], groups: Sequence[str]
) -> list[Row]:
    """One server at a time. A baseline runs twice if vLLM gives it another backend than the policy has."""
    sizes = [f"--max-num-seqs={MAX_STREAMS}"]
    if not has_gpu():
        sizes = [
            "--block-size=16",
            f"--num-gpu-blocks-override={CPU_POOL_CACHES * cache // 16}",
            "--max-num-seqs=64",
            "--max-num-batched-tokens=2048",
        ]
    setups = Setups(model, cache, [*sizes, *flags])
    workloads = Workloads(setups, batches)
    limit = (COLD_LENGTH + 1) * cache
    by_name = {
        "sink": setups.sink(limit),
        "window": setups.window(limit),
        "full": setups.full((max(STREAM_LENGTHS) + 1) * cache),
        "pin": setups.sink(limit, pin=cache // 2),
        "parking": setups.parking(limit),
    }
    results: dict[str, Results] = defaultdict(dict)
    on_default: dict[str, Results] = defaultdict(dict)
    default_backends, policy_backend = set(), None
    for name, setup in by_name.items():
        if not (wanted := dict.fromkeys(GROUPS[group][0] for group in groups if name in GROUPS[group][1])):
            continue
        try:
            backend, measured = _run(setup, name, workloads, wanted)
        except ServerExited as error:
            # Some models are refused offloading. That must not cost the other rows.
            if name != "parking" or len(groups) == 1:
                raise
            note(f"  No row for parked chats. {error}")
            continue
        policy_backend, same_backend = policy_backend or backend, measured
        if backend != policy_backend:
            default_backends.add(backend)
            _, same_backend = _run(setup.on_backend(policy_backend), name, workloads, wanted)
        for workload in wanted:
            results[workload][name], on_default[workload][name] = same_backend[workload], measured[workload]

    def rows_of(results: dict[str, Results]) -> list[Row]:
        return [row for group in groups for row in GROUPS[group][2](results[GROUPS[group][0]], cache)]

    rows, suffix = rows_of(results), f", on {' or '.join(sorted(default_backends))}"
    others = (row for row in rows_of(on_default) if row not in rows)
    return rows + [replace(row, against=row.against + suffix, at_most=None, at_least=None) for row in others]


def _run(setup: Setup, name: str, workloads: Workloads, wanted: Iterable[str]) -> tuple[str, dict[str, Any]]:
    """The server's attention backend, and what each workload measured."""
    measured = {}
    with setup.serve() as server:
        workloads.warm_up(server)
        for workload in wanted:
            measured[workload] = getattr(workloads, workload)(server, name)
            note(f"  {workload}: {measured[workload]}")
        return attention_backend(server), measured
