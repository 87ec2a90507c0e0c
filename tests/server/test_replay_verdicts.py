"""`vllm-sink replay` against the running server. It is here to share that server."""

from collections import Counter

import pytest
from support.engine import Remote

from server import templates
from server.chatting import CEILING, STREAM_LIMIT, TOOLS, WINDOW, assistant, history, model, tool_round, user
from server.random_chats import Shape, random_chat

FLAGS = ["--kv-policy=sink", f"--kv-max-sink-tokens={CEILING}", f"--kv-stream-limit={STREAM_LIMIT}"]
# The server's window comes second, so it is judged on a rendering that was made for another.
WINDOWS = [WINDOW // 2, WINDOW, 3 * WINDOW]


def replayed(folder, bodies, flags):
    """For each chat, where each turn ends and its outcome under the server's window. Then the most sent."""
    import asyncio

    from vllm_sink.tools.offline import server_arguments
    from vllm_sink.tools.replay.chats import read_chat
    from vllm_sink.tools.replay.frontend import Frontend
    from vllm_sink.tools.replay.turns import Trial, replay_chat

    frontend = Frontend(server_arguments(folder, [*FLAGS, *flags]))
    trials = [Trial(frontend, frontend.policy(window)) for window in WINDOWS]
    sizes, render = [], frontend.render
    frontend.render = lambda request, admission: (
        sizes.append(len(request.messages)) or render(request, admission)
    )

    async def turns(body):
        chat = read_chat(body, last_turn_only=False)
        outcomes = [outcomes[1] async for outcomes in replay_chat(frontend, trials, chat)]
        return list(zip(chat.turn_ends, outcomes, strict=True))

    return [asyncio.run(turns(body)) for body in bodies], max(sizes)


@pytest.fixture(scope="module")
def replay():
    with Remote() as child:
        yield lambda bodies, *flags: child.call(replayed, model(), bodies, flags)


def served(server, body, end, **fields):
    """The verdict and the pin, as a client can tell them."""
    response = server.post("/v1/chat/completions", **{**body, "messages": body["messages"][:end], **fields})
    if response.status_code == 400:
        return "refused", None
    pin, evicted = (int(response.headers[f"x-kv-{name}-tokens"]) for name in ("pinned", "evicted"))
    out_of_window = max(response.json()["usage"]["prompt_tokens"] - pin - WINDOW, 0)
    return "cut" if evicted > out_of_window else "evicting" if evicted else "unchanged", pin


def check(server, bodies, chats, every=1, **fields):
    """Gives the count of each verdict."""
    turns = [(body, *turn) for body, turns in zip(bodies, chats, strict=True) for turn in turns[::every]]
    reasons = Counter(outcome.reason for _, _, outcome in turns if outcome.reason)

    def refusals():
        return Counter(
            {name: server.metric("vllm_sink_refused_requests_total", reason=name) for name in reasons}
        )

    before = refusals()
    for body, end, (verdict, pin, *_) in turns:
        expected = (verdict, None if verdict == "refused" else pin)
        assert served(server, body, end, max_tokens=1, **fields) == expected, (bodies.index(body), end)
    assert refusals() - before == reasons
    return Counter(outcome.verdict for _, _, outcome in turns)


def test_each_verdict_and_pin_is_the_servers(server, replay):
    paste, chat = user("x" * 2 * WINDOW), history(2)
    agent = [*chat, *(message for _ in range(3) for message in tool_round("4 bar"))]
    bodies = [
        {"messages": [*agent, assistant("Fine."), user("Thanks.")]},
        {"messages": chat, "tools": TOOLS, "tool_choice": "none"},
        {"messages": [*chat, assistant("Yes?"), paste, assistant("Read."), user("Good.")]},
        {"messages": [*chat, assistant("Yes?"), paste], "vllm_xargs": {"kv_overflow": "clip"}},
        {"messages": chat, "vllm_xargs": {"kv_overflow": "none"}},
        {"messages": history(2, system="Be brief. " * 44)},
        {"messages": chat, "truncate_prompt_tokens": 200, "truncation_side": "left"},
    ]
    verdicts = check(server, bodies, replay(bodies)[0])
    assert verdicts.keys() == {"unchanged", "evicting", "cut", "refused"}


def test_an_answer_ends_early_exactly_where_the_server_ends_it(server, replay):
    chat = history(2)
    response = server.post("/v1/chat/completions", messages=chat, ignore_eos=True)
    room = response.json()["usage"]["completion_tokens"]
    bodies = [{"messages": [*chat, assistant("x" * length)]} for length in (room, room + 1)]
    chats, _ = replay([*bodies, {**bodies[1], "max_tokens": 500}])
    assert [turns[-1][1].ends_early for turns in chats] == [False, True, False]


def test_a_long_chat_is_not_rendered_whole_and_still_gets_the_servers_verdicts(server, replay):
    messages = history(25)
    messages[30:30] = [message for _ in range(2) for message in tool_round("4 bar")]
    bodies = [{"messages": messages}]
    chats, most_sent = replay(bodies)
    assert most_sent < len(messages)
    assert check(server, bodies, chats, every=4).keys() >= {"evicting", "cut"}


@pytest.mark.slow
def test_a_chat_is_cut_at_the_stream_limit_as_by_the_server(server, replay):
    bodies = [{"messages": history(105)}]
    (turns,), _ = replay(bodies)
    first = [outcome.verdict for _, outcome in turns].index("cut")
    assert check(server, bodies, [turns[first - 1 : first + 1]]) == {"evicting": 1, "cut": 1}


@pytest.mark.slow
def test_chats_of_any_shape_get_the_servers_verdicts(server, replay):
    template, shape = templates.GATHERING, Shape(WINDOW, lambda length: "x" * length)
    drawn = (random_chat(seed, shape) for seed in range(4))
    bodies = [{"messages": messages, "tools": tools, "tool_choice": "none"} for messages, tools in drawn]
    chats, _ = replay(bodies, f"--chat-template={template}")
    assert check(server, bodies, chats, every=3, chat_template=template).total() > 5
