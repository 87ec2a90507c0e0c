"""The Responses and Conversations API, through the official clients."""

import asyncio
import io
import json
import runpy
from pathlib import Path

import agents
import openai
import pytest
from server.chatting import SYSTEM, user

from store.storing import (
    SHORT_REPLY,
    TOOL,
    TOOL_CALL,
    TRACED,
    assert_same_answer,
    exchanges,
    ok,
    prompt_of,
    query,
    resend,
    rows_in,
    turn,
)


def create(client, **fields):
    return client.responses.create(model="model", extra_body=SHORT_REPLY, **fields)


def texts(items):
    return [item.content[0].text for item in items]


@pytest.mark.parametrize("in_conversation", [False, True])
def test_system_messages_reasoning_and_tool_calls_are_kept(server, in_conversation):
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Ask the gauge."}]}
    items = [{"role": "system", "content": SYSTEM}, user("Is it on?"), thought]
    fields = {"tools": [TOOL], "chat_template_kwargs": {"habit": "REASONING_OF_LAST_LOOP"}}
    link = {"conversation": {"id": server.client.conversations.create().id}} if in_conversation else {}
    first = turn(server, items, **TOOL_CALL, **fields, **link)
    (call,) = first["output"]
    result = [{"type": "function_call_output", "call_id": call["call_id"], "output": "7"}]
    second = turn(server, result, None if in_conversation else first, **fields, **link)
    assert prompt_of(second) == prompt_of(resend(server, [*items, call, *result], **fields))
    assert all(text in second["input_messages"][0]["message"] for text in (SYSTEM, "Ask the gauge.", "north"))
    assert second.get("conversation") == link.get("conversation")


def test_each_fork_has_only_its_own_past(server):
    root = turn(server, "Start.")
    paths = [(root, [user("Start."), *root["output"]])]
    for number, parent in enumerate([0, 0, 1, 2, 2, 5, 0, 3]):
        previous, items = paths[parent]
        items = [*items, user(f"Way {number}.")]
        response = turn(server, items[-1:], previous)
        assert prompt_of(response) == prompt_of(resend(server, items))
        listed = server.client.responses.input_items.list(response["id"], order="asc", limit=2)
        assert texts(listed)[::2] == [item["content"] for item in items[::2]]
        paths.append((response, items + response["output"]))


def test_a_stream_is_stored_before_it_ends(server):
    first = create(server.client, input="One.")
    for event in create(server.client, input="Two.", previous_response_id=first.id, stream=True):
        if event.type == "response.created":
            assert event.response.previous_response_id == first.id
        if event.type == "response.incomplete":
            assert server.client.responses.retrieve(event.response.id) == event.response
    third = turn(server, "Three.", {"id": event.response.id})
    said = [user("One."), first.output[0].to_dict(), user("Two."), event.response.output[0].to_dict()]
    assert_same_answer(third, resend(server, [*said, user("Three.")]))


def test_the_headers_count_the_whole_chat(server):
    first = turn(server, [*exchanges(30), user("On.")])
    response = server.post("/v1/responses", input="And?", previous_response_id=first["id"], **SHORT_REPLY)
    assert int(response.headers["x-kv-first-visible-message"]) > 56
    assert int(response.headers["x-kv-evicted-tokens"]) > 2 * ok(response)["usage"]["input_tokens"]


def test_tools_that_an_old_item_added_stay(server):
    added = {"type": "additional_tools", "role": "developer", "tools": [TOOL]}
    items = [*exchanges(3), added, *exchanges(40), user("On.")]
    first = turn(server, items)
    stored = turn(server, "And?", first)
    resent = resend(server, [*items, *first["output"], user("And?")])
    pin = resent["usage"]["kv_pinned_tokens"]
    assert prompt_of(stored)[:pin] == prompt_of(resent)[:pin]
    assert "gauge" in stored["input_messages"][0]["message"] and stored["usage"]["input_tokens"] < 1500


def test_deleting_a_response_erases_what_no_other_needs(server, store_file):
    before = rows_in(store_file)
    root = create(server.client, input="Root.")
    left, right = (
        create(server.client, input=way, previous_response_id=root.id) for way in ("Left.", "Right.")
    )
    for gone in (root, left):
        server.client.responses.delete(gone.id)
        with pytest.raises(openai.NotFoundError):
            create(server.client, input="On.", previous_response_id=gone.id)
    assert texts(server.client.responses.input_items.list(right.id))[::2] == ["Right.", "Root."]
    assert not query(store_file, "SELECT 1 FROM kv_items WHERE CAST(body AS TEXT) LIKE '%Left.%'")
    server.client.responses.delete(right.id)
    assert rows_in(store_file) == before


def test_a_conversation_and_its_items(server, store_file):
    before, conversations = rows_in(store_file), server.client.conversations
    name = conversations.create(items=[user("a"), user("b")], metadata={"topic": "pumps"}).id
    added = conversations.items.create(name, items=[user(text) for text in "cde"]).data
    assert conversations.retrieve(name).metadata == {"topic": "pumps"}
    assert conversations.update(name, metadata={"x": "y"}) == conversations.retrieve(name)
    assert conversations.items.retrieve(added[1].id, conversation_id=name) == added[1]
    response = create(server.client, input="f", conversation=name)
    conversations.items.delete(added[0].id, conversation_id=name)
    remaining = [*"abdef", response.output_text]
    assert texts(conversations.items.list(name, limit=2, order="asc")) == remaining
    assert texts(conversations.items.list(name, limit=4)) == remaining[::-1]
    assert texts(server.client.responses.input_items.list(response.id, order="asc")) == remaining[:-1]
    resent = resend(server, [*map(user, "abdef"), response.output[0].to_dict(), user("g")])
    assert prompt_of(turn(server, "g", conversation=name)) == prompt_of(resent)
    assert conversations.delete(name).deleted and rows_in(store_file) == before


def test_a_deleted_item_is_gone_from_a_chat_that_left_some_out(server):
    items = [*exchanges(40), user("On.")]
    name = server.client.conversations.create(items=items[:-1]).id
    first = turn(server, items[-1:], conversation=name)
    for item in server.client.conversations.items.list(name, order="asc", limit=2).data:
        server.client.conversations.items.delete(item.id, conversation_id=name)
    resent = resend(server, [*items[2:], *first["output"], user("And?")])
    assert_same_answer(turn(server, "And?", conversation=name), resent)


def test_a_turn_whose_conversation_changed_meanwhile_is_not_stored(server):
    name = server.client.conversations.create().id
    body = {"ignore_eos": True}
    events = server.client.responses.create(
        model="model", input="Slow.", conversation=name, stream=True, max_output_tokens=300, extra_body=body
    )
    server.client.conversations.items.create(name, items=[user("Quick.")])
    with pytest.raises(openai.APIError, match="send it again"):
        list(events)
    assert texts(server.client.conversations.items.list(name)) == ["Quick."]


def test_a_chat_belongs_to_its_api_key_and_salt(server):
    name = server.client.conversations.create().id
    in_conversation = turn(server, "Mine.", conversation=name, cache_salt="s")
    response = turn(server, "Mine.", cache_salt="s", request_id="chosen")
    assert response["id"] != "chosen" and len(response["id"]) > 48
    item = f"/v1/conversations/{name}/items/{in_conversation['output'][0]['id']}"
    paths = [item, f"/v1/conversations/{name}/items", f"/v1/responses/{response['id']}/input_items"]
    deletable = [item, f"/v1/responses/{response['id']}", f"/v1/conversations/{name}"]
    other = {"Authorization": "Bearer other"}
    for link in ({"conversation": name}, {"previous_response_id": response["id"]}):
        body = {"input": "On.", **SHORT_REPLY, **link}
        for salt, headers in (("s", other), ("t", None), (None, None)):
            assert (
                server.http.post(
                    "/v1/responses", json=body | {"cache_salt": salt}, headers=headers
                ).status_code
                == 404
            )
        ok(server.post("/v1/responses", cache_salt="s", **body))
    for method, path in [
        *(("GET", path) for path in paths + deletable),
        *(("DELETE", path) for path in deletable),
    ]:
        assert server.http.request(method, path, headers=other).status_code == 404
        ok(server.http.request(method, path))


@pytest.mark.parametrize("name", ["resp_0", "conv_0", "a\0b", "é" * 5000])
def test_an_unknown_id_is_not_found(server, name):
    for link in ("conversation", "previous_response_id"):
        response = server.post("/v1/responses", input="Hi.", **{link: name})
        assert response.status_code == 404 and len(response.text) < 400


def test_store_false_and_a_refused_turn_store_nothing(server, store_file):
    first, name = turn(server, "One."), server.client.conversations.create().id
    before = rows_in(store_file)
    for link in ({}, {"previous_response_id": first["id"]}, {"conversation": name}):
        response = ok(server.post("/v1/responses", input="Two.", store=False, **SHORT_REPLY, **link))
        assert server.http.get(f"/v1/responses/{response['id']}").status_code == 404
    assert server.post("/v1/responses", input="x" * 900, previous_response_id=first["id"]).status_code == 400
    assert rows_in(store_file) == before


def test_what_cannot_be_served_is_refused_with_the_cause(server):
    name = server.client.conversations.create().id
    inside = turn(server, "Hi.", conversation=name)["id"]
    for path, body, cause in [
        ("responses", {"input": "x", "conversation": name, "previous_response_id": inside}, "not both"),
        ("responses", {"input": "x", "previous_response_id": inside}, name),
        ("responses", {"input": "x", "conversation": 7}, "must be an id"),
        ("responses", {"input": "x", "background": True}, "background"),
        ("responses", {"input": []}, "no input"),
        ("conversations", {"items": [user("Hi."), {"role": "king"}]}, "items[1]"),
        ("conversations", {"items": [{"type": "item_reference", "id": "x"}]}, "Unsupported"),
        (f"conversations/{name}/items", {"items": [{}] * 70000}, "65536"),
    ]:
        response = server.post(f"/v1/{path}", **body)
        assert response.status_code == 400 and cause in response.text, response.text[:500]


def test_any_text_comes_back(server):
    text = "a\0'); DROP TABLE kv_items; -- \ud800 你好"
    body = json.dumps({"items": [user(text)]})
    name = ok(
        server.http.post("/v1/conversations", content=body, headers={"content-type": "application/json"})
    )["id"]
    assert texts(server.client.conversations.items.list(name)) == [text]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_openai_agents_gets_the_same_run_however_it_keeps_the_history(server, is_streamed):
    @agents.function_tool(strict_mode=False)
    def gauge(pump: str) -> str:
        return f"{pump} is on"

    class CallThenAnswer(agents.OpenAIResponsesModel):
        def _build_response_create_kwargs(self, *args, **kwargs):
            fields = super()._build_response_create_kwargs(*args, **kwargs)
            is_result = fields["input"][-1].get("type") == "function_call_output"
            answer = {"structured_outputs": {"choice": ["On."]}} if is_result else {}
            # This template does not print the ids of calls, which are random.
            habit = {"chat_template_kwargs": {"habit": "PLAIN"}}
            return fields | {"extra_body": TRACED | TOOL_CALL | answer | habit}

    async def prompts(way):
        client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
        agent = agents.Agent("a", instructions=SYSTEM, tools=[gauge], model=CallThenAnswer("model", client))
        options = {"run_config": agents.RunConfig(tracing_disabled=True), **await way(client)}
        earlier, seen = [], []
        for question in ("North?", "Again?"):
            sent = [*earlier, user(question)]
            if is_streamed:
                result = agents.Runner.run_streamed(agent, sent, **options)
                _ = [event async for event in result.stream_events()]
            else:
                result = await agents.Runner.run(agent, sent, **options)
            for raw in result.raw_responses:
                seen.append(prompt_of((await client.responses.retrieve(raw.response_id)).to_dict()))
            if way is resending:
                earlier = result.to_input_list()
            elif way is chaining:
                options["previous_response_id"] = result.last_response_id
        return seen

    async def resending(client):
        return {}

    async def chaining(client):
        return {"auto_previous_response_id": True}

    async def conversation(client):
        return {"conversation_id": (await client.conversations.create()).id}

    async def session(client):
        return {"session": agents.OpenAIConversationsSession(openai_client=client)}

    agents.set_tracing_disabled(True)
    resent, *others = (asyncio.run(prompts(way)) for way in (resending, chaining, conversation, session))
    assert len(resent) == 4 and others == [resent] * 3


def test_the_log_monitor_sends_only_new_lines(server):
    monitor = runpy.run_path(Path(__file__).parents[2] / "docs/recipes/log_monitor.py")["monitor"]
    log = "".join(f"{number:03} pump ok\n" for number in range(20))
    sizes = []
    http = openai.DefaultHttpxClient(
        event_hooks={"request": [lambda request: sizes.append(len(request.content))]}
    )
    client = server.client.with_options(http_client=http)
    *_, last = monitor(client, io.BytesIO(log.encode()), "Errors?", max_output_tokens=1)
    asked = [item for item in client.responses.input_items.list(last.id, order="asc") if item.role == "user"]
    assert "".join(texts(asked)).replace("\nErrors?", "") == log
    assert len(asked) == 10 and len(set(sizes[2:11])) == 1
