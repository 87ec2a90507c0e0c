import json
import shlex
import shutil
import tracemalloc

import pytest
from commands import run_command
from support.tiny import tiny_model

from vllm_sink.tools.errors import UserError
from vllm_sink.tools.replay.chats import read_chat
from vllm_sink.tools.replay.records import Malformed, read_records

FUNCTION = {"name": "gauge", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "000000200", "type": "function", "function": {"name": "gauge", "arguments": '{"at": "Süd"}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Pressure in Süd?\u2028"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "4 bar", "tool_call_id": "000000200"},
    {"role": "assistant", "content": "4 bar."},
]
OPENAI = {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]}
SHAREGPT = {
    "id": "a1",
    "system": "Be brief.",
    "tools": json.dumps([FUNCTION]),
    "conversations": [
        {"from": "human", "value": "Pressure in Süd?\u2028"},
        {"from": "function_call", "value": json.dumps({"name": "gauge", "arguments": {"at": "Süd"}})},
        {"from": "observation", "value": "4 bar"},
        {"from": "gpt", "value": "4 bar."},
    ],
}
LINE = json.dumps(OPENAI, ensure_ascii=False)


def records(path, encoding=None):
    with path.open("rb") as raw:
        yield from read_records(path, raw, encoding)


def saved(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "chats.jsonl"
    path.write_bytes(text.encode(encoding))
    return path


def said(*roles):
    return {"messages": [{"role": role, "content": "Hi."} for role in roles]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"{LINE}\n{LINE}",
        f"\r\n{LINE}\r\n \r\n{LINE}\r\n\r\n",
        f"[{LINE},{LINE}]",
        json.dumps([OPENAI] * 2, indent=2),
    ],
    ids=["lines", "windows", "array", "indented"],
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, text, encoding):
    assert [record.value for record in records(saved(tmp_path, text, encoding))] == [OPENAI, OPENAI]


def test_an_array_on_one_line_is_not_held_in_memory(tmp_path):
    path = saved(tmp_path, json.dumps([{"messages": "x" * 2**14}] * 2**9))
    tracemalloc.start()
    count = sum(1 for _ in records(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (count, peak < 2**20) == (2**9, True)


def test_a_bad_line_has_its_own_number_and_spoils_no_other(tmp_path):
    long = json.dumps({"messages": "x" * 2**18})
    path = tmp_path / "chats"
    path.write_bytes(f"{long}\n\n{LINE[:20]}\n".encode() + b'{"messages": "S\xfcd"}\n{}\n')
    found = [(place, isinstance(value, Malformed)) for place, value in records(path)]
    assert found == [("line 1", False), ("line 3", True), ("line 4", True), ("line 5", False)]
    assert list(records(path, "cp1252"))[2].value == {"messages": "Süd"}


@pytest.mark.parametrize(("text", "number"), [(f"[\n{LINE},\n{{oops}}\n]", 3), (f"[\n{LINE},\n", 2)])
def test_a_broken_array_names_its_line(tmp_path, text, number):
    with pytest.raises(UserError, match=f"line {number}: the JSON array"):
        list(records(saved(tmp_path, text)))


def test_sharegpt_becomes_the_same_request():
    ours, theirs = (read_chat(record, False) for record in (OPENAI, SHAREGPT))
    assert theirs.request.messages == ours.request.messages == MESSAGES
    assert theirs.request.tools == ours.request.tools
    assert theirs.turn_ends == ours.turn_ends == [2, 4]


@pytest.mark.parametrize(
    ("record", "last_turn_only", "ends"),
    [
        (said("system", "assistant", "user", "user", "assistant", "assistant", "user"), False, [4, 7]),
        (said("user", "assistant", "user", "assistant"), True, [3]),
        ({"custom_id": "1", "body": said("user", "assistant", "user")}, False, [3]),
    ],
)
def test_a_turn_is_wherever_an_answer_is_due(record, last_turn_only, ends):
    assert read_chat(record, last_turn_only).turn_ends == ends


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (["Hi."], "expected an object"),
        ({"body": {"prompt": "Hi."}}, "expected an object"),
        (said("user", "Assistant"), "where the server expects 'assistant'"),
        ({"messages": "Hi."}, "must be a list"),
        ({"messages": [{"content": "Hi."}]}, 'message 1 needs a "role"'),
        ({"messages": [*MESSAGES, {"role": "user", "content": 7}]}, "message 6 is not a valid"),
        ({"conversations": [{"from": "narrator", "value": "Hi."}]}, "from 'narrator'"),
        ({"conversations": [{"from": "function_call", "value": "gauge()"}]}, "cannot be read as JSON"),
        ({**OPENAI, "max_tokens": "many"}, "max_tokens"),
        ({**OPENAI, "tools": 7}, "tools"),
    ],
)
def test_a_malformed_chat_gets_its_cause(record, cause):
    with pytest.raises(Malformed, match=cause):
        read_chat(record, False)


def test_a_message_of_media_alone_keeps_an_empty_text():
    chat = read_chat({"messages": [{"role": "user", "content": [{"type": "image"}] * 2}]}, False)
    assert (chat.num_media, chat.request.messages[0]["content"]) == (2, [{"type": "text", "text": ""}])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has no weights, and a name that a shell would split."""
    folder = tmp_path_factory.mktemp("replay") / "my model"
    return shutil.copytree(
        tiny_model(max_position_embeddings=1024), folder, ignore=shutil.ignore_patterns("*.safetensors")
    )


@pytest.fixture
def log(tmp_path, model):
    """A system prompt that the smaller window's ceiling has no room for, a picture and a bad line."""
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chat = said("system", *["user", "assistant"] * 6)
    chat["messages"][0]["content"] = "Be brief. " * 20
    chat["messages"][1]["content"] = [picture, {"type": "text", "text": "Hi."}]
    lines = [{"model": str(model), **chat}, {"conversations": []}, {"text": "Hi."}]
    return saved(tmp_path, "\n".join(map(json.dumps, lines)))


def test_it_ends_with_flags_under_which_the_log_is_served(log, model):
    flags = ["--windows", 100, 400, "--skip-malformed"]
    outcome = run_command("replay", log, *flags, "--", "--kv-sink-tokens", 4)
    assert outcome.status == 0, outcome.stderr
    for note in ("6 turns of 1 chat", "1 media part", "1 chat with nothing", "line 3: expected", "forgotten"):
        assert note in outcome.stdout
    command = "--kv-sink-tokens 4 --kv-policy sink --kv-window 100 --kv-max-sink-tokens 256"
    assert shlex.split(outcome.stdout.splitlines()[-1]) == ["vllm", "serve", str(model), *command.split()]


@pytest.mark.slow
def test_it_says_when_no_window_is_within_the_limits(log):
    flags = ["--windows", 100, 200, "--max-chats", 1, "--min-unchanged", "100%", "--json"]
    result = run_command("replay", log, *flags, "--", "--kv-max-sink-tokens", 16).json()
    assert [(row["window"], row["refused_by_reason"]) for row in result["rows"]] == [
        (window, {"pin_ceiling": 6}) for window in (100, 200)
    ]
    assert not result["meets_limits"]
    # Each byte is a token, and so is each control token, written _ here.
    assert result["chosen"]["needed_ceiling"] == len("_system\n_\n_user\nHi.") + 200


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "line 3: expected an object"),
        (["--windows", 2000], "more than the 1024 that the model sees"),
        (["--", "--kv-window", 64], "with --windows"),
        (
            ["--", "--chat-template", "{{ raise_exception('Not so.') }}"],
            "line 1: the server cannot render it",
        ),
    ],
)
def test_a_mistake_gets_one_line(log, flags, cause):
    assert cause in run_command("replay", log, *flags).refusal()
