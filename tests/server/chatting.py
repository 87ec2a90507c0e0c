"""The test server's settings, and one way to ask each of its routes."""

import json
import string

from support.engine import Result
from support.tiny import byte_tokenizer, tiny_model

SINK_TOKENS = 16
WINDOW = 96
CACHE = SINK_TOKENS + WINDOW
CEILING = 448
STREAM_LIMIT = 6000
BLOCK_SIZE = 16
NUM_BLOCKS = 640

TOKENIZER = byte_tokenizer()
LETTERS = TOKENIZER.encode(string.ascii_lowercase)
# Replies of letters read back as the same tokens, as a trained model's do.
LETTERS_ONLY = {"allowed_token_ids": LETTERS}

SYSTEM = "You watch the pumps. The pass code is 7431. Answer in one line."
TASK = "Find out why pump 4 stopped."
PARAMETERS = {
    "type": "object",
    "properties": {"pump": {"enum": ["north", "south"]}},
    "required": ["pump"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "gauge", "parameters": PARAMETERS}}]
# The end of `history`, from the last reply's text on.
NEWEST = "<|im_end|>\n<|im_start|>user\nAnd now?<|im_end|>\n<|im_start|>assistant\n"
LENGTH_ERROR = "This model's maximum context length is "

CHAT_ROUTES = ["chat", "responses", "messages"]
ROUTES = [*CHAT_ROUTES, "completions"]


def model():
    return tiny_model(max_position_embeddings=1024)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool_round(*results, **fields):
    ids = [f"call{index:05}" for index in range(len(results))]
    function = {"name": "gauge", "arguments": '{"pump": "north"}'}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    answers = [{"role": "tool", "tool_call_id": i, "content": r} for i, r in zip(ids, results, strict=True)]
    return [assistant("", tool_calls=calls, **fields), *answers]


def history(num_turns, system=SYSTEM, newest="And now?"):
    messages = [{"role": "system", "content": system}, user(TASK)]
    for turn in range(num_turns):
        messages += [assistant(f"Reading {turn} is normal."), user(f"Check gauge {turn}.")]
    return [*messages, assistant("Done."), user(newest)]


def count(text):
    return len(TOKENIZER.encode(text))


def response_items(messages):
    def items(message):
        if message["role"] == "tool":
            return [
                {
                    "type": "function_call_output",
                    "call_id": message["tool_call_id"],
                    "output": message["content"],
                }
            ]
        calls = message.get("tool_calls", ())
        return [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls] or [
            message
        ]

    return [item for message in messages for item in items(message)]


def anthropic_messages(messages):
    def converted(message):
        if message["role"] == "tool":
            return user(
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": message["tool_call_id"],
                        "content": message["content"],
                    }
                ]
            )
        uses = [
            {
                "type": "tool_use",
                "id": call["id"],
                "name": call["function"]["name"],
                "input": json.loads(call["function"]["arguments"]),
            }
            for call in message.get("tool_calls", ())
        ]
        return assistant(uses) if uses else message

    return list(map(converted, messages))


def ask(server, route, messages, *, max_tokens=1, options=None, tools=None, **fields):
    """The HTTP response to the same conversation on any route. A completion gets the joined texts."""
    body = {"temperature": 0, "vllm_xargs": options, **fields}
    functions = [tool["function"] for tool in tools or ()]
    if route == "responses":
        body["tools"] = [{"type": "function", **function} for function in functions]
        return server.post(
            "/v1/responses", input=response_items(messages), max_output_tokens=max_tokens, **body
        )
    if route == "messages":
        body["tools"] = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions] or None
        system = messages[0]["content"]
        return server.post(
            "/v1/messages",
            system=system,
            messages=anthropic_messages(messages[1:]),
            max_tokens=max_tokens,
            **body,
        )
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True}
    if route == "chat":
        return server.post(
            "/v1/chat/completions", messages=messages, tools=tools, max_tokens=max_tokens, **body
        )
    prompt = "".join(message["content"] for message in messages)
    return server.post("/v1/completions", prompt=prompt, max_tokens=max_tokens, **body)


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def usage_of(response):
    """The final usage, streamed or not, with `prompt` and `output` under one name for all routes."""
    assert response.status_code == 200, response.text
    bodies = events(response) or [response.json()]
    usage = [usage for body in bodies if (usage := body.get("response", body).get("usage"))][-1]
    cached = usage.get("cache_read_input_tokens", 0) + usage.get("cache_creation_input_tokens", 0)
    prompt = usage.get("prompt_tokens") or usage["input_tokens"] + cached
    return {**usage, "prompt": prompt, "output": usage.get("completion_tokens") or usage["output_tokens"]}


def error_of(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def traced_chat(server, messages, **fields):
    """The response's body, with token ids and logprobs."""
    response = ask(server, "chat", messages, logprobs=True, return_token_ids=True, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def result_of(body, index=0):
    choice = body["choices"][index]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    cached = body["usage"]["prompt_tokens_details"]["cached_tokens"]
    return Result(body["prompt_token_ids"], choice["token_ids"], [], logprobs, cached)


def pinned_text(body):
    return TOKENIZER.decode(body["prompt_token_ids"][: body["usage"]["kv_pinned_tokens"]])
