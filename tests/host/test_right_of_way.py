"""Long requests take their stages in turn, and never hold up a short one or each other for good."""

import asyncio
from contextlib import suppress

import pytest

from vllm_sink.frontend import right_of_way
from vllm_sink.tools.bench.replay import front_end


async def start(is_long, work):
    async def request():
        right_of_way.announce(is_long)
        await work()

    task = asyncio.create_task(request())
    await asyncio.sleep(0)
    return task


async def occupy():
    async with right_of_way.long_stage():
        await asyncio.Event().wait()


def run(scenario):
    return asyncio.run(asyncio.wait_for(scenario, 120))


def test_stages_run_one_at_a_time_and_the_oldest_request_goes_first():
    entered, inside = [], set()

    async def stages(name):
        for _ in range(3):
            async with right_of_way.long_stage():
                assert not inside
                inside.add(name)
                entered.append(name)
                await asyncio.sleep(0)
                inside.remove(name)

    async def scenario():
        await asyncio.gather(*[await start(True, lambda name=name: stages(name)) for name in "abcd"])

    run(scenario())
    assert sorted(entered) == sorted("abcd" * 3)
    assert "".join(entered).rindex("a") < entered.index("d")


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_client_that_leaves_passes_its_turn_on(order):
    async def scenario():
        leaving = [await start(True, occupy) for _ in order]
        last = await start(True, right_of_way.give_way)
        await (await start(False, right_of_way.give_way))
        assert not last.done()
        for index in order:
            leaving[index].cancel()
            with suppress(asyncio.CancelledError):
                await leaving[index]
        await last

    run(scenario())


@pytest.mark.parametrize(
    ("num_messages", "num_tokens", "waits"),
    [(2, 0, False), (200, 0, True), (0, 100, False), (0, 70_000, True)],
)
def test_only_long_prompts_of_a_large_body_wait_for_their_turn(dummy, num_messages, num_tokens, waits):
    route = "chat" if num_messages else "completions"
    body = {"messages": dummy.chat(num_messages, 0, 8)} if num_messages else {"prompt": [300] * num_tokens}

    async def scenario():
        async with front_end(dummy.write(), "--kv-policy=sink") as front:

            async def ask():
                await (await front.ask(route, body, lambda event: None)).abandon()

            other = await start(True, occupy)
            request = await start(True, ask)
            if waits:
                queue = right_of_way._crossing_of(asyncio.get_running_loop())._waiting
                while len(queue) < 2:
                    assert not request.done()
                    await asyncio.sleep(0.01)
                other.cancel()
            await request
            assert other.done() == waits

    run(scenario())
