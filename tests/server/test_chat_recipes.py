import io
import re
import runpy
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from server.chatting import BLOCK_SIZE, LETTERS_ONLY, STREAM_LIMIT, SYSTEM, TOKENIZER, WINDOW

RECIPES = Path(__file__).parents[2] / "docs" / "recipes"


def recipe(name, member):
    return runpy.run_path(RECIPES / f"{name}.py")[member]


def test_the_endless_chat_outlives_the_stream_limit(server):
    chat = recipe("endless_chat", "EndlessChat")(server.client, SYSTEM, max_tokens=1, extra_body=LETTERS_ONLY)
    lengths = []
    for turn in range(75):
        assert chat.say(f"{turn:.<60}").isalpha()
        lengths.append(chat.num_tokens)
    (drop,) = [before - after for before, after in pairwise(lengths) if after < before]
    assert lengths[-1] + drop > STREAM_LIMIT > max(lengths) and drop > STREAM_LIMIT / 3


def test_the_agent_keeps_its_pin_while_old_pages_are_evicted(server, capsys):
    # Random weights never choose a tool of their own accord.
    forced = {
        "structured_outputs": {"choice": ['<tool_call>{"name":"next_page","arguments":{}}</tool_call>']}
    }
    answer = recipe("agent", "run_agent")(
        server.client, "Count the x.", "x" * 40, max_tokens=80, extra_body=forced
    )
    steps = re.findall(r"(\d+) tokens pinned, (\d+) evicted", capsys.readouterr().err)
    assert answer is None and len(steps) == 4
    assert len({pinned for pinned, _ in steps}) == 1 and int(steps[-1][1]) > 2 * WINDOW


def test_the_log_monitor_sees_every_line_and_computes_only_what_is_new(server):
    lines = [f"{number:03} pump ok\n" for number in range(60)]
    source = io.BytesIO("".join(lines).encode())
    responses = list(recipe("log_monitor", "monitor")(server.client, source, "Errors?", max_tokens=2))
    lengths = [response.usage.prompt_tokens for response in responses]
    question = len(TOKENIZER.encode("\nErrors?<|im_end|>\n<|im_start|>assistant\n"))
    assert lengths[-1] > 7 * WINDOW
    for before, response in zip(lengths, responses[1:], strict=False):
        assert response.usage.prompt_tokens - before + question + len(lines[0]) <= WINDOW
        assert response.usage.prompt_tokens_details.cached_tokens > before - question - BLOCK_SIZE


@pytest.mark.slow
def test_the_log_monitor_outlives_the_stream_limit(server):
    source = io.BytesIO(b"x" * (STREAM_LIMIT + WINDOW))
    responses = recipe("log_monitor", "monitor")(server.client, source, "Errors?", max_tokens=1)
    lengths = [response.usage.prompt_tokens for response in responses]
    assert sum(after < before for before, after in pairwise(lengths)) == 2 and not source.read()


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("endless_chat", [], "newest message"),
        ("agent", [__file__, "Sum it up."], "tokens pinned"),
        ("log_monitor", ["Errors?", "--max-tokens", "4"], ""),
    ],
)
def test_the_recipes_run_as_scripts(server, name, arguments, error):
    command = [sys.executable, RECIPES / f"{name}.py", *arguments, "--url", f"{server.url}/v1"]
    done = subprocess.run(command, input=f"Hi\n{'x' * 2 * WINDOW}\n".encode(), capture_output=True)
    assert done.returncode == 0 and done.stdout.strip() and error in done.stderr.decode(), done.stderr
