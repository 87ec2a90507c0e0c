import json
import subprocess
import sys

import pytest
from support.engine import Engine, EngineError, sampling_params, to_result
from support.exactness import assert_exact
from support.tiny import random_tokens

from server.chatting import (
    CACHE,
    CEILING,
    LENGTH_ERROR,
    SINK_TOKENS,
    STREAM_LIMIT,
    SYSTEM,
    TASK,
    TOKENIZER,
    TOOLS,
    WINDOW,
    history,
    model,
    tool_round,
)


@pytest.fixture(scope="module")
def engine():
    with Engine(
        model(), {"window": WINDOW, "max_sink_tokens": CEILING, "stream_limit": STREAM_LIMIT}
    ) as running:
        yield running


def chat(engine, conversations, params=None, **arguments):
    def run(llm):
        shared = sampling_params(**{"max_tokens": 3, **(params or {})})
        before = shared.clone()
        outputs = llm.chat(conversations, shared, use_tqdm=False, **arguments)
        assert (shared.extra_args, shared.max_tokens) == (before.extra_args, before.max_tokens)
        return list(map(to_result, outputs))

    return engine.call(run)


def tokens_before(result, text):
    prompt = TOKENIZER.decode(result.prompt)
    return len(TOKENIZER.encode(prompt[: prompt.index(text)]))


def test_chats_that_share_sampling_parameters_each_pin_their_opening(engine):
    for result in chat(engine, [history(5), history(5, system=SYSTEM * 3)]):
        assert_exact(model(), result, tokens_before(result, TASK) + len(TASK), WINDOW)


def test_an_agent_pins_its_tools_and_task(engine):
    (result,) = chat(engine, history(5), tools=TOOLS)
    assert_exact(model(), result, tokens_before(result, TASK) + len(TASK), WINDOW)


@pytest.mark.parametrize(("options", "pin"), [({"kv_pin": "none"}, SINK_TOKENS), ({"kv_sink_tokens": 3}, 3)])
def test_extra_args_set_the_pin(engine, options, pin):
    (result,) = chat(engine, history(5), {"extra_args": options})
    assert_exact(model(), result, pin, WINDOW)


@pytest.mark.parametrize(
    ("messages", "params", "cause"),
    [
        (history(1), {"pin": True}, "kv_sink_tokens must be"),
        (history(1), {"pin": b"16"}, "kv_sink_tokens must be"),
        (history(1), {"extra_args": {"kv_overflow": {}}}, "kv_overflow must be"),
        (history(1), {"max_tokens": STREAM_LIMIT, "min_tokens": STREAM_LIMIT}, "--kv-stream-limit"),
        (history(1, newest="x" * STREAM_LIMIT), {}, "--kv-stream-limit"),
        (history(1, newest="x" * WINDOW), {}, "newest message"),
        (history(5, system="s" * CEILING), {}, "--kv-max-sink-tokens"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_engine_clean(engine, messages, params, cause):
    with pytest.raises(EngineError, match=f"VLLMValidationError.*{cause}"):
        chat(engine, [history(0), messages], params)
    assert not engine.call(lambda llm: llm.llm_engine.has_unfinished_requests())


def test_no_max_tokens_means_the_cache(engine):
    (result,) = engine.generate([random_tokens(5)], max_tokens=None)
    assert len(result.output) == CACHE


def test_each_chat_gets_the_view_of_its_own_options(engine):
    messages = [*history(3, newest="Now pump 5."), *tool_round("4 bar"), *tool_round("5 bar")]
    (result,), (whole,) = (
        chat(engine, messages, {"extra_args": args}) for args in (None, {"kv_pin": "task"})
    )
    assert len(result.prompt) < len(whole.prompt) and "gauge 0" in TOKENIZER.decode(whole.prompt)
    assert_exact(model(), result, tokens_before(result, "pump 5.") + len("pump 5."), WINDOW)
    (clipped,) = chat(engine, history(1, newest="x" * 500), {"extra_args": {"kv_overflow": "clip"}})
    assert "characters removed" in TOKENIZER.decode(clipped.prompt[-WINDOW:])


def test_truncation_spares_the_pin(engine):
    (result,) = chat(engine, history(5), tokenization_kwargs={"truncate_prompt_tokens": 150})
    assert len(result.prompt) == 150 and SYSTEM in TOKENIZER.decode(result.prompt)
    assert TOKENIZER.decode(result.prompt).endswith("<|im_start|>assistant\n")


def test_a_raw_prompt_is_checked_too(engine):
    def add(llm):
        llm.llm_engine.add_request("raw", "x" * 200, sampling_params(extra_args={"kv_overflow": "none"}))

    with pytest.raises(EngineError, match=LENGTH_ERROR):
        engine.call(add)


def test_finding_the_pin_and_the_newest_message_does_not_render_the_history_again():
    def rendered_lengths(llm, messages):
        lengths, render = [], llm.renderer.render_messages

        def recording(*args):
            conversation, prompt = render(*args)
            lengths.append(len(prompt["prompt"]))
            return conversation, prompt

        llm.renderer.render_messages = recording
        llm.chat(messages, sampling_params(), tools=TOOLS, use_tqdm=False)
        del llm.renderer.render_messages
        return lengths

    chats = [history(turns, newest=f"{turns:02}?") for turns in (5, 80)]
    # Near the stream limit, the history is measured to find a cut.
    with Engine(model(), {"window": WINDOW, "max_sink_tokens": CEILING}) as engine:
        (*short, _), (*long, whole) = (sorted(engine.call(rendered_lengths, messages)) for messages in chats)
    assert short == long and len(long) == 2 and whole > 10 * max(long)


@pytest.mark.slow
def test_run_batch_pins_counts_and_refuses_line_by_line(tmp_path):
    bodies = [{"messages": history(5), "max_tokens": 1}, {"messages": history(1, newest="x" * WINDOW)}]
    lines = [
        json.dumps({"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body})
        for index, body in enumerate(bodies)
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "run-batch", "--model", model()]
    flags = ["--kv-policy", "sink", "--kv-window", str(WINDOW), "--kv-cache-memory-bytes", str(2**24)]
    subprocess.run([*command, *flags, "-i", source, "-o", target], check=True)
    results = {result["custom_id"]: result for result in map(json.loads, target.read_text().splitlines())}
    assert results["0"]["response"]["body"]["usage"]["kv_pinned_tokens"] > len(SYSTEM)
    assert results["1"]["response"]["status_code"] == 400 and "newest message" in str(results["1"]["error"])
