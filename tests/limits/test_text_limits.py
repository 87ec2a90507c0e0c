"""The limits of vLLM's real renderer: what its tokenizer is given, and in which order."""

import asyncio
import threading
from dataclasses import replace

import pytest
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.exceptions import VLLMValidationError
from vllm.renderers import renderer_from_config

from vllm_sink.server.limits import renderer as limited
from vllm_sink.server.limits.fields import check_fields
from vllm_sink.server.limits.sequences import cap_output
from vllm_sink.server.limits.sizes import MIB
from vllm_sink.speedups.piece_tokenizer import BATCH_CHARS

STREAM_LIMIT = 300_000


def make_renderer(dummy, **options):
    config = {"kv_policy": {"name": "sink", "window": 4080, "stream_limit": STREAM_LIMIT}}
    arguments = EngineArgs(model=dummy.write(), additional_config=config, **options)
    return renderer_from_config(arguments.create_engine_config())


@pytest.fixture(scope="module")
def renderer(dummy):
    return make_renderer(dummy, renderer_num_workers=1)


class Steps:
    """The first piece of each call of the tokenizer, which waits while `go` is clear."""

    def __init__(self, backend):
        self.backend, self.texts, self.go = backend, [], threading.Event()
        self.num_chars = 0
        self.go.set()

    def encode_batch_fast(self, texts, **kwargs):
        self.texts.append(texts[0])
        self.num_chars += sum(map(len, texts))
        assert self.go.wait(60)
        return self.backend.encode_batch_fast(texts, **kwargs)


@pytest.fixture
def steps(renderer, monkeypatch):
    steps = Steps(renderer._pieces._backend)
    monkeypatch.setattr(renderer._pieces, "_backend", steps)
    yield steps
    steps.go.set()


def numbered(word, num_chars):
    """A text in which no piece repeats."""
    return " ".join(f"{word}{number:07}" for number in range(num_chars // (len(word) + 8)))


def render(renderer, text, skip_mm_cache=False, **options):
    params = replace(renderer.default_cmpl_tok_params, **options)
    return renderer.render_cmpl([{"prompt": text}], params, skip_mm_cache=skip_mm_cache)[0]


@pytest.mark.parametrize("character", ["7", "a", " ", "好"])
@pytest.mark.parametrize("skip_mm_cache", [False, True])
def test_an_endless_run_is_not_tokenised(renderer, steps, character, skip_mm_cache):
    text = character * (4 * MIB // len(character.encode()) + 1)
    with pytest.raises(VLLMValidationError, match="run of more than 4194304 bytes"):
        render(renderer, text, skip_mm_cache, max_total_tokens=None)
    assert steps.texts == []


@pytest.mark.parametrize("skip_mm_cache", [False, True])
def test_tokenising_stops_at_the_stream_limit(renderer, steps, skip_mm_cache):
    with pytest.raises(VLLMValidationError, match=f"context length is {STREAM_LIMIT} tokens"):
        render(renderer, numbered("stops", 2_000_000), skip_mm_cache)
    assert steps.num_chars < 2 * STREAM_LIMIT


def test_a_text_without_a_limit_of_its_own_gets_one(renderer, steps, monkeypatch):
    monkeypatch.setattr(renderer, "sizes", replace(renderer.sizes, uncut_tokens=STREAM_LIMIT))
    with pytest.raises(VLLMValidationError, match=f"more than {STREAM_LIMIT} tokens, the most to truncate"):
        render(renderer, numbered("uncut", 2_000_000), max_total_tokens=None)
    assert steps.num_chars < 2 * STREAM_LIMIT


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_what_truncation_drops_is_not_tokenised(renderer, steps, side):
    text = numbered(f"{side}", 2_000_000)
    ids = render(renderer, text, truncate_prompt_tokens=10, truncation_side=side)["prompt_token_ids"]
    head, tail = (renderer.tokenizer.encode(part) for part in (text[:99], text[-99:]))
    assert ids == (head[:10] if side == "right" else tail[-10:])
    assert steps.num_chars < 2 * BATCH_CHARS


@pytest.mark.parametrize("options", [{"return_token_offsets": True}, {}])
def test_a_text_that_cannot_be_cut_is_limited_as_a_whole(renderer, monkeypatch, options):
    if not options:
        monkeypatch.setattr(renderer, "_pieces", None)
    with pytest.raises(VLLMValidationError, match="more than 8388608 bytes of text"):
        render(renderer, "the cat " * (MIB + 1), max_total_tokens=None, **options)


def test_so_is_a_chat_that_is_tokenised_while_it_is_rendered(dummy, renderer):
    whole = make_renderer(dummy, enable_prompt_embeds=True)
    text = {"messages": [{"role": "user", "content": "the cat " * 1024}] * 1025}
    image = {"messages": [{"role": "user", "content": [{"image_url": {"url": "data:" + "A" * 9 * MIB}}]}]}
    check_fields(renderer, text, 9 * MIB)
    check_fields(whole, image, 9 * MIB)
    with pytest.raises(VLLMValidationError, match="more than 8388608 bytes of text"):
        check_fields(whole, text, 9 * MIB)
    assert (renderer.sizes.body_bytes, whole.sizes.body_bytes) == (64 * MIB, 576 * MIB)


@pytest.mark.parametrize(
    ("logprobs", "n", "max_tokens"),
    [(None, 8, 10**6), (0, 8, 10**6), (1, 1, 524_288), (20, 1, 49_932), (20, 8, 6241), (20, 1024, 4096)],
)
def test_an_answer_ends_before_its_logprobs_pass_the_limit(renderer, logprobs, n, max_tokens):
    params = SamplingParams(n=n, logprobs=logprobs, max_tokens=10**6)
    cap_output(renderer, params)
    assert params.max_tokens == max_tokens


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


async def held_up(renderer, steps, requests):
    """Tasks for lists of texts. The first is in the tokenizer, and the others are queued for it."""
    steps.go.clear()
    tasks = [
        asyncio.create_task(renderer.render_cmpl_async([{"prompt": text} for text in texts]))
        for texts in requests
    ]
    await until(lambda: steps.texts and renderer._lanes.steps._work_queue.qsize() == len(tasks) - 1)
    return tasks


@pytest.fixture
def lower_threshold(monkeypatch):
    monkeypatch.setattr(limited, "MIN_LONG_REQUEST_CHARS", 2 * BATCH_CHARS)


@pytest.mark.usefixtures("lower_threshold")
def test_long_requests_leave_the_threads_to_short_ones(renderer, steps):
    async def race():
        many_prompts = [numbered(f"list{index}x", 1000) for index in range(200)]
        long_texts = [[numbered(f"long{index}x", 3 * BATCH_CHARS)] for index in range(4)]
        stuck = await held_up(renderer, steps, [many_prompts, *long_texts])
        await renderer.render_cmpl_async([{"prompt": "hi"}])
        assert not any(task.done() for task in stuck)
        steps.go.set()
        await asyncio.gather(*stuck)

    asyncio.run(race())


@pytest.mark.usefixtures("lower_threshold")
def test_a_warm_turn_waits_for_one_step_of_each_cold_request(renderer, steps):
    history = numbered("warm", 3 * BATCH_CHARS)
    render(renderer, history)
    steps.texts.clear()

    async def race():
        cold = [[numbered(f"cold{index}x", 4 * BATCH_CHARS)] for index in range(4)]
        tasks = await held_up(renderer, steps, [*cold, [history + " more"]])
        steps.go.set()
        await asyncio.gather(*tasks)

    asyncio.run(race())
    (position,) = [index for index, text in enumerate(steps.texts) if "warm" in text]
    assert position <= 4 < len(steps.texts) / 3


@pytest.mark.usefixtures("lower_threshold")
def test_an_abandoned_request_is_tokenised_no_further(renderer, steps):
    async def hang_up():
        texts = [[numbered(f"gone{index}x", 4 * BATCH_CHARS)] for index in range(4)]
        tasks = await held_up(renderer, steps, texts)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        steps.go.set()
        await renderer.render_cmpl_async([{"prompt": numbered("next", 4 * BATCH_CHARS)}])

    asyncio.run(hang_up())
    assert sum("gone" in text for text in steps.texts) == 1
