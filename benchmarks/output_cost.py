"""What one more token costs the front end, late in a long output and early in a short one."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.replay import Answer, FrontEnd, front_end
from vllm_sink.tools.bench.dummy import NON_ASCII_WORDS, DummyModel
from vllm_sink.tools.bench.report import Row, tokens_text

EARLY_TOKENS = 8192
# The output is built up through the same code, but many tokens a step.
FILL_STEP = 1024
ROUNDS, ROUND_TOKENS = 21, 100

_CHAT = {"messages": [{"role": "user", "content": "Go on."}]}
_TOOLS = {"tools": [{"type": "function", "function": {"name": "look_up"}}], "tool_choice": "auto"}
_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
_R1, _QWEN = ("--reasoning-parser=deepseek_r1",), ("--reasoning-parser=qwen3",)
_HERMES = (*_QWEN, "--enable-auto-tool-choice", "--tool-call-parser=hermes")


@dataclass(frozen=True)
class Case:
    name: str
    route: str
    body: dict[str, Any]
    flags: tuple[str, ...]
    opening: str = "<think>"


CASES = (
    Case("chat, streamed, deepseek_r1", "chat", _CHAT | _USAGE | {"stream": True}, _R1),
    Case("chat, not streamed, qwen3", "chat", _CHAT, _QWEN),
    Case("chat, streamed, qwen3 and hermes", "chat", _CHAT | _TOOLS | {"stream": True}, _HERMES, "</think>"),
    Case("Responses, streamed, qwen3", "responses", {"input": "Go on.", "stream": True}, _QWEN),
)


def late_token(model: DummyModel, late_tokens: int) -> Iterator[Row]:
    flags = ("--kv-policy=sink", f"--kv-stream-limit={2 * (late_tokens + EARLY_TOKENS)}")
    for case in CASES:
        late, early = asyncio.run(_time_case(model, case, late_tokens, flags))
        name = f"Host time a token after {tokens_text(late_tokens)} generated: {case.name}"
        yield Row(name, late, f"after {tokens_text(EARLY_TOKENS)}", early, "µs", at_most=1.2)


async def _time_case(model: DummyModel, case: Case, late_tokens: int, flags: tuple[str, ...]) -> list[float]:
    """Medians of CPU time, over rounds that alternate between the two requests."""
    words = (model.text(7, seed) + NON_ASCII_WORDS[seed % len(NON_ASCII_WORDS)] for seed in range(FILL_STEP))
    tokens = model.encode("".join(words))
    async with front_end(model.write(), *flags, *case.flags) as front:
        answers = [await _grow(front, model, case, tokens, size) for size in (late_tokens, EARLY_TOKENS)]
        rounds = [[await _time(answer, tokens[:ROUND_TOKENS]) for answer in answers] for _ in range(ROUNDS)]
        for answer in answers:
            await answer.abandon()
    return [median(times) for times in zip(*rounds, strict=True)]


async def _grow(front: FrontEnd, model: DummyModel, case: Case, tokens: list[int], size: int) -> Answer:
    limit = {"max_output_tokens" if case.route == "responses" else "max_tokens": size + EARLY_TOKENS}
    answer = await front.ask(case.route, case.body | limit, receive=lambda event: None)
    await answer.generate(model.encode(case.opening))
    for _ in range(size // FILL_STEP):
        await answer.generate(tokens[:FILL_STEP])
    return answer


async def _time(answer: Answer, tokens: list[int]) -> float:
    start = time.thread_time()
    for token in tokens:
        await answer.generate([token])
    return 1e6 * (time.thread_time() - start) / len(tokens)
