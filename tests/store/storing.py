"""The settings of the servers that store chats, and ways to talk to them."""

import sqlite3
from contextlib import closing, contextmanager

from server import templates
from server.chatting import LETTERS, TOOLS, WINDOW
from support.server import serve
from support.tiny import CHAT_TEMPLATE, tiny_model

STREAM_LIMIT = 2400
CEILING = 448
# Two layers.
HORIZON = 2 * (WINDOW - 1)
# A Responses request cannot bring its own template, so it picks one by an argument.
TEMPLATE = (
    "{% if habit is undefined %}"
    + CHAT_TEMPLATE
    + "".join(f"{{% elif habit == '{name}' %}}{getattr(templates, name)}" for name in templates.HABITS)
    + "{% endif %}"
)
SHORT_REPLY = {"temperature": 0, "max_output_tokens": 3, "logit_bias": dict.fromkeys(map(str, LETTERS), 50)}
NO_REPLY = {"max_output_tokens": 1, "logit_bias": {"2": 100}}
TRACED = {**SHORT_REPLY, "include": ["message.output_text.logprobs"], "enable_response_messages": True}
TOOL = {"type": "function", **TOOLS[0]["function"]}
_CALL = '<tool_call>{"name":"gauge","arguments":{"pump":"north"}}</tool_call>'
# Random weights never choose a tool of their own accord.
TOOL_CALL = {"structured_outputs": {"choice": [_CALL]}, "max_output_tokens": 80, "logit_bias": None}


@contextmanager
def serve_store(url, *flags, model=None, env=None):
    policy = ["--kv-policy", "sink", "--kv-window", WINDOW, "--num-gpu-blocks-override", 640]
    limits = ["--kv-max-sink-tokens", CEILING, "--kv-stream-limit", STREAM_LIMIT]
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    store = ["--kv-session-store", url] if url else []
    model = model or tiny_model(max_position_embeddings=1024, chat_template=TEMPLATE)
    with serve(model, *policy, *limits, *tools, *store, *flags, env=env) as server:
        server.http.headers["Authorization"] = f"Bearer {server.client.api_key}"
        yield server


def query(store_file, statement, *values):
    with closing(sqlite3.connect(store_file)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def rows_in(store_file):
    tables = ("kv_chats", "kv_branches", "kv_items", "kv_responses")
    return [query(store_file, f"SELECT count(*) FROM {table}") for table in tables]


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def turn(server, sent, previous=None, **fields):
    previous_id = previous and previous["id"]
    return ok(server.post("/v1/responses", input=sent, previous_response_id=previous_id, **TRACED | fields))


def resend(server, items, **fields):
    return turn(server, items, store=False, **fields)


def prompt_of(response):
    return response["input_messages"][0]["tokens"]


def assert_same_answer(stored, resent):
    """The prompts may differ only between the pin and the horizon."""
    pin = resent["usage"]["kv_pinned_tokens"]
    assert stored["usage"]["kv_pinned_tokens"] == pin
    ours, theirs = prompt_of(stored), prompt_of(resent)
    assert ours[:pin] == theirs[:pin]
    assert ours[pin:][-HORIZON - 1 :] == theirs[pin:][-HORIZON - 1 :]
    for one, other in zip(_logprobs(stored), _logprobs(resent), strict=True):
        assert one["token"] == other["token"] and abs(one["logprob"] - other["logprob"]) < 2e-4
    assert stored["usage"]["kv_first_visible_message"] == resent["usage"]["kv_first_visible_message"]


def _logprobs(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return [entry for message in messages for entry in message["content"][0]["logprobs"]]


def exchanges(count, start=0):
    """About 100 tokens each."""
    return [
        {"role": role, "content": f"{role} {number:.<25}"}
        for number in range(start, start + count)
        for role in ("user", "assistant")
    ]
