import asyncio
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
from support.children import CONTEXT
from support.engine import DEFAULTS, Result, sampling_params, to_result
from support.exactness import assert_exact
from support.tiny import random_tokens

from server.chatting import CEILING, TASK, TOKENIZER, WINDOW, count, history, model

CHAT = history(1)
CHAT_TEXT = TOKENIZER.apply_chat_template(CHAT, tokenize=False)
LATER_CHUNKS = [random_tokens(120, seed) for seed in range(2)]
# The options of the request as a whole, then the pin that each chunk asks for.
SESSIONS = {
    "first chunk": (None, [40, None, 70]),
    "request": ({"kv_sink_tokens": 50}, [None, 0, None]),
    "chat": ({"kv_pin": "task"}, [None, None, 70]),
    "above the ceiling": (None, [CEILING + 1, None, None]),
}


async def run_session(engine, name, options, chunk_pins):
    from vllm.engine.protocol import StreamingInput
    from vllm.exceptions import VLLMValidationError
    from vllm.renderers import ChatParams
    from vllm.sampling_params import RequestOutputKind

    def params(pin=None, **overrides):
        return sampling_params(pin, output_kind=RequestOutputKind.DELTA, **overrides)

    async def chunks():
        _, (first,) = await engine.renderer.render_chat_async([CHAT], ChatParams())
        prompts = [first, *({"prompt_token_ids": tokens} for tokens in LATER_CHUNKS)]
        for prompt, pin in zip(prompts, chunk_pins, strict=True):
            yield StreamingInput(prompt, params(pin))

    try:
        outputs = engine.generate(chunks(), params(extra_args=options), name)
        results = [to_result(output) async for output in outputs]
    except VLLMValidationError as error:
        return str(error)
    last = [result for result in results if result.output][-1]
    # Each chunk replaces the token sampled after the one before.
    prompt = TOKENIZER.encode(CHAT_TEXT) + [token for chunk in LATER_CHUNKS for token in chunk]
    return Result(prompt, last.output[-1:], [], last.output_logprobs[-1:], 0)


def run_sessions(folder):
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def run():
        policy = {"name": "sink", "window": WINDOW, "max_sink_tokens": CEILING}
        arguments = AsyncEngineArgs(folder, additional_config={"kv_policy": policy}, **DEFAULTS)
        engine = AsyncLLM.from_engine_args(arguments)
        try:
            return {name: await run_session(engine, name, *pins) for name, pins in SESSIONS.items()}
        finally:
            engine.shutdown()

    return asyncio.run(run())


@pytest.fixture(scope="module")
def sessions():
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(run_sessions, model()).result()


@pytest.mark.parametrize(
    ("name", "pin"),
    [("first chunk", 40), ("request", 50), ("chat", count(CHAT_TEXT.split(TASK)[0] + TASK))],
)
def test_later_chunks_keep_the_first_pin(sessions, name, pin):
    assert_exact(model(), sessions[name], pin, WINDOW)


def test_a_pin_above_the_ceiling_is_refused_since_the_length_is_unknown(sessions):
    assert "--kv-max-sink-tokens" in sessions["above the ceiling"]
