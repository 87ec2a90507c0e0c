import io
import re
import runpy
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from server.chatting import BLOCK_SIZE, LETTERS_ONLY, STREAM_LIMIT, SYSTEM, WINDOW

RECIPES = Path(__file__).parents[2] / "docs" / "recipes"


def recipe(name, member):
    return runpy.run_path(RECIPES / f"{name}.py")[member]


def test_the_endless_chat_outlives_the_stream_limit(server):
    chat = recipe("endless_chat", "EndlessChat")(server.client, SYSTEM, max_tokens=1, extra_body=LETTERS_ONLY)
    before = server.metric("vllm_sink_cut_requests_total")
    for turn in range(90):
        assert chat.say(f"{turn:.<60}").isalpha()
    assert server.post("/tokenize", messages=chat.messages).json()["count"] > STREAM_LIMIT
    assert server.metric("vllm_sink_cut_requests_total") > before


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


def test_without_a_store_the_log_monitor_resends_and_computes_only_what_is_new(server):
    source = io.BytesIO("".join(f"{number:03} pump ok\n" for number in range(30)).encode())
    responses = list(recipe("log_monitor", "monitor")(server.client, source, "Errors?", max_output_tokens=2))
    assert len(responses) == 15 and responses[-1].usage.input_tokens > 7 * WINDOW
    for before, after in pairwise(response.usage for response in responses):
        assert after.input_tokens - before.input_tokens <= WINDOW
        assert after.input_tokens_details.cached_tokens >= before.input_tokens - BLOCK_SIZE


def test_without_a_store_nothing_is_stored_and_a_conversation_is_refused(server):
    response = server.client.responses.create(model=server.model, input="Hi.", max_output_tokens=1)
    assert server.http.get(f"/v1/responses/{response.id}").status_code == 404
    assert server.post("/v1/responses", input="On.", previous_response_id=response.id).status_code == 404
    for path in ("/v1/responses", "/v1/responses/render"):
        refusal = server.post(path, input="On.", conversation="conv_0")
        assert refusal.status_code == 400 and "--kv-session-store" in refusal.text


@pytest.mark.slow
def test_the_log_monitor_outlives_the_stream_limit(server):
    source = io.BytesIO(b"x" * (STREAM_LIMIT // 2))
    responses = recipe("log_monitor", "monitor")(server.client, source, "Errors?", max_output_tokens=1)
    lengths = [response.usage.input_tokens for response in responses]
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
