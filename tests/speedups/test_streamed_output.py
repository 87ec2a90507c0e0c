"""The real routes and parsers answer as stock vLLM does, without copying the output for each token."""

import asyncio
import itertools
import random
import re
import tracemalloc

import pytest
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser

from benchmarks.replay import front_end
from vllm_sink.speedups import detokenizer_text
from vllm_sink.speedups.growing_output import GrowingStreamState, TokenHistory

CALL = '<tool_call>\n{"name": "look_up", "arguments": {"word": "naïve 🙂"}}\n</tool_call>'
OUTPUTS = [
    "<think> bake 🙂 a < b</think> привет <tool lo 你好",
    f" ke 你好</think> lo <tool_ 🙂{CALL} between {CALL} after",
    "<think> never <think> ends 🙂",
    f"{CALL[:-20]}",
    '[look_up(word="🙂"), look_up(word="b")]',
    "<think> a</think> b <think> c</think> d",
]
FUNCTION = {"name": "look_up", "parameters": {"type": "object", "properties": {"word": {"type": "string"}}}}
CHAT = {"messages": [{"role": "user", "content": "Go"}]}
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
VARYING = re.compile(r'"(created|created_at|completed_at|id|item_id|call_id)": ?("[^"]*"|[\d.]+)')


def parser_flags(reasoning, tools):
    flags = [f"--reasoning-parser={reasoning}"] if reasoning else []
    return flags + (["--enable-auto-tool-choice", f"--tool-call-parser={tools}"] if tools else [])


def requests(tools):
    chat_tools = (
        {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "auto"} if tools else {}
    )
    responses_tools = {"tools": [{"type": "function", **FUNCTION}]} if tools else {}
    return [
        ("chat", CHAT | chat_tools | USAGE | {"stream": True}),
        ("chat", CHAT | chat_tools | {"stream": True, "stop": ["between"]}),
        ("chat", CHAT | chat_tools),
        ("responses", responses_tools | {"input": "Go", "stream": True}),
        ("responses", responses_tools | {"input": "Go"}),
        ("completions", {"prompt": "Go", "stream": True}),
    ]


async def answer(front, route, body, tokens, seed):
    events, chance, tokens = [], random.Random(seed), iter(tokens)
    request = await front.ask(route, body, events.append)
    while step := list(itertools.islice(tokens, chance.choice([1, 1, 1, 5]) if seed else 1)):
        await request.generate(step)
    await request.finish([300])
    return [VARYING.sub("", event if isinstance(event, str) else event.model_dump_json()) for event in events]


@pytest.mark.parametrize(
    ("reasoning", "tools"),
    [
        (None, None),
        ("deepseek_r1", None),
        ("deepseek_r1", "hermes"),
        ("qwen3", None),
        ("qwen3", "hermes"),
        (None, "pythonic"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                (None, "hermes"),
                ("qwen3", "qwen3_xml"),
                ("deepseek_r1", "qwen3_xml"),
                ("deepseek_v3", "xlam"),
                (None, "olmo3"),
                ("granite", "granite4"),
                ("step3", "longcat"),
                ("ernie45", "ernie45"),
            ]
        ),
    ],
)
def test_answers_match_stock(dummy, stock, monkeypatch, reasoning, tools):
    monkeypatch.setattr(detokenizer_text, "SHORT_TEXT", 3)

    async def compare():
        async with front_end(dummy.write(), "--kv-policy=sink", *parser_flags(reasoning, tools)) as front:
            for (route, body), text, seed in itertools.product(requests(tools), OUTPUTS, range(2)):
                with stock():
                    expected = await answer(front, route, body, dummy.encode(text), seed)
                assert not any('{"error":{' in event for event in expected)
                assert await answer(front, route, body, dummy.encode(text), seed) == expected

    asyncio.run(compare())


async def bytes_allocated_late(dummy, flags, route, body, opening):
    """The most memory that one token needs beyond what it keeps, after 40k tokens of wide text."""
    async with front_end(dummy.write(), "--kv-policy=sink", *flags) as front:
        limit = {"max_output_tokens" if route == "responses" else "max_tokens": 10**5}
        request = await front.ask(route, body | limit, lambda event: None)
        await request.generate(dummy.encode(opening + " 🙂"))
        for seed in range(40):
            await request.generate(dummy.token_ids(1000, seed))
        tracemalloc.start()
        peaks = []
        for token in dummy.token_ids(21, "late"):
            tracemalloc.reset_peak()
            await request.generate([token])
            kept, peak = tracemalloc.get_traced_memory()
            peaks.append(peak - kept)
        tracemalloc.stop()
        await request.abandon()
    return sorted(peaks)[len(peaks) // 2]


@pytest.mark.parametrize(
    ("reasoning", "tools", "request_index", "opening"),
    [
        ("deepseek_r1", None, 0, "<think>"),
        ("qwen3", None, 0, "<think>"),
        ("qwen3", "hermes", 0, "</think>"),
        ("qwen3", None, 2, "<think>"),
        ("deepseek_r1", None, 3, "<think>"),
    ],
)
def test_a_late_token_copies_nothing_long(dummy, stock, reasoning, tools, request_index, opening):
    case = (dummy, parser_flags(reasoning, tools), *requests(tools)[request_index], opening)
    assert asyncio.run(bytes_allocated_late(*case)) < 50_000
    with stock():
        assert asyncio.run(bytes_allocated_late(*case)) > 500_000


def test_logged_outputs_are_whole(dummy, stock, monkeypatch):
    logged = []

    async def stream():
        flags = ("--kv-policy=sink", "--enable-log-requests", "--enable-log-outputs")
        async with front_end(dummy.write(), *flags) as front:
            logger = front.state.openai_serving_chat.request_logger
            monkeypatch.setattr(logger, "log_outputs", lambda **entry: logged.append(entry["outputs"]))
            await answer(front, "chat", CHAT | {"stream": True}, dummy.encode(OUTPUTS[0]), 0)

    asyncio.run(stream())
    assert logged[-1] == OUTPUTS[0] + dummy.tokenizer.decode([300])


def test_a_plugins_parser_may_keep_the_lists_it_is_given(dummy, stock):
    kept = []

    class Keeping(DeepSeekR1ReasoningParser):
        def extract_reasoning_streaming(self, *args):
            kept.append(args[4])
            return super().extract_reasoning_streaming(*args)

    async def stream():
        async with front_end(dummy.write(), "--kv-policy=sink", "--reasoning-parser=keeping") as front:
            return await answer(front, "chat", CHAT | {"stream": True}, [400, 401, 402], 0)

    ReasoningParserManager.register_module("keeping", module=Keeping)
    asyncio.run(stream())
    assert kept == [[400], [400, 401], [400, 401, 402], [400, 401, 402, 300]]


def test_parsers_see_the_history_that_vllm_would_give_them():
    chance, state, text, ids = random.Random(0), GrowingStreamState(), "", []
    for _ in range(2000):
        delta, delta_ids = chance.choice(["", "a", "é🙂"]), chance.sample(range(99), chance.randint(0, 2))
        current = state.advance(delta, delta_ids)
        assert (state.previous_text, state.previous_token_ids) == (text, ids)
        text, ids = text + delta, ids + delta_ids
        assert current == (text, ids)
        assert isinstance(current[1], TokenHistory)
        assert all((token in current[1]) == (token in ids) for token in chance.sample(range(99), 3))
        if chance.random() < 0.02:
            current = text, ids = delta, delta_ids
        state.commit(*current)
