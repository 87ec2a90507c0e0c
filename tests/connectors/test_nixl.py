"""Two real engines, a prefiller and a decoder, over NIXL on the loopback interface."""

import time

import pytest
from media.streams import Stream, error
from support.engine import Engine, sampling_params, to_result
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import scheduler_of
from support.media_models import FAMILIES, data_url, image, media_model
from support.tiny import random_tokens

from connectors.chats import BLOCK, JUMPING_LENGTH, PINS, POLICY, SINKS, WINDOW, take_counts, two_group_model
from connectors.sides import decode, prefill, side

pytestmark = pytest.mark.slow


def blocks_in_use(llm):
    """An offline engine learns that its blocks were read only while it steps."""
    scheduler, deadline = scheduler_of(llm), time.monotonic() + 10
    while scheduler.has_requests() and time.monotonic() < deadline:
        llm.llm_engine.step()
    return scheduler.kv_cache_manager.block_pool.get_usage()


@pytest.fixture(scope="module")
def model():
    return two_group_model()


@pytest.fixture(scope="module")
def prefiller(model):
    with side(model, "kv_producer") as engine:
        yield engine


@pytest.fixture(scope="module")
def decoder(model):
    with side(model, "kv_consumer") as engine:
        yield engine


@pytest.fixture(scope="module")
def single(model):
    with Engine(model, POLICY, block_size=BLOCK) as engine:
        yield engine


def test_two_engines_agree_with_one_at_every_length_in_a_block(model, prefiller, decoder, single):
    lengths = [2, 11, *range(100, 100 + BLOCK), *range(JUMPING_LENGTH, JUMPING_LENGTH + BLOCK)]
    take_counts(decoder)
    for length in lengths:
        prompt, pin = random_tokens(length, seed=length), PINS[length % len(PINS)]
        result = to_result(decode(decoder, prompt, prefill(prefiller, prompt, pin), pin))
        assert take_counts(decoder).computed_prompt_tokens == 1
        (alone,) = single.generate([prompt], pins=[pin], max_tokens=3)
        assert result.output == alone.output
        assert result.output_logprobs == pytest.approx(alone.output_logprobs, abs=TOLERANCE)
        if length < JUMPING_LENGTH + 2:
            assert_exact(model, result, pin, WINDOW)
    assert oracle_error(model, result, pin, WINDOW + 1) > 10 * TOLERANCE
    assert take_counts(prefiller).skipped_prompt_tokens > 0
    assert prefiller.call(blocks_in_use) == decoder.call(blocks_in_use) == 0


def test_a_transfer_of_the_wrong_pin_block_would_be_seen(model, prefiller, decoder):
    prompt = random_tokens(100, seed=1)
    transfer = prefill(prefiller, prompt)
    transfer["remote_block_ids"] = [[ids[1], *ids[1:]] for ids in transfer["remote_block_ids"]]
    assert oracle_error(model, to_result(decode(decoder, prompt, transfer)), SINKS, WINDOW) > 10 * TOLERANCE


def test_later_turns_join_the_decoder_s_own_blocks(model, prefiller, decoder):
    tokens = random_tokens(90, seed=2)
    for message_length in (0, 1, 20, 70):
        prompt = tokens + random_tokens(message_length)
        take_counts(decoder)
        result = to_result(decode(decoder, prompt, prefill(prefiller, prompt, 19), 19))
        assert take_counts(decoder).computed_prompt_tokens == 1
        assert_exact(model, result, 19, WINDOW)
        tokens = result.token_ids


@pytest.mark.parametrize("fault", ["pin", "prompt", "long answer"])
def test_the_decoder_computes_a_prompt_whose_blocks_it_did_not_get(model, prefiller, decoder, fault):
    prompt = random_tokens(100, seed=fault)
    theirs = random_tokens(100) if fault == "prompt" else prompt
    transfer = prefill(prefiller, theirs, 4 if fault == "pin" else None, 20 if fault == "long answer" else 1)
    result = to_result(decode(decoder, prompt, transfer))
    assert result.num_cached_tokens == 0
    assert_exact(model, result, SINKS, WINDOW)
    assert prefiller.call(blocks_in_use) == 0


def test_a_failed_transfer_leaves_nothing_in_the_cache(model, prefiller, decoder):
    prompt = random_tokens(100, seed=3)
    transfer = {**prefill(prefiller, prompt), "remote_blocks_expiry_time": 0.001}
    assert decode(decoder, prompt, transfer).outputs[0].finish_reason == "error"
    (result,) = decoder.generate([prompt])
    assert result.num_cached_tokens == 0
    assert_exact(model, result, SINKS, WINDOW)


def test_the_decoder_loads_blocks_only_for_the_same_images():
    model, policy = media_model("qwen3-vl"), {"sink_tokens": SINKS, "window": 51}

    def ask(llm, seed, transfer, max_tokens):
        picture = {"type": "image_url", "image_url": {"url": data_url(image(seed))}}
        params = sampling_params(max_tokens=max_tokens, allowed_token_ids=list(range(3, 259)))
        params.extra_args = {"kv_transfer_params": transfer, "kv_sink_tokens": SINKS, "kv_overflow": "all"}
        return llm.chat([{"role": "user", "content": [picture] * 2}], params, use_tqdm=False)[0]

    marks = FAMILIES["qwen3-vl"].marks["image"] * 2
    text = f"<|im_start|>user\n{marks}<|im_end|>\n<|im_start|>assistant\n"
    with side(model, "kv_producer", policy) as prefiller, side(model, "kv_consumer", policy) as decoder:
        for theirs, ours in ((0, 0), (1, 2)):
            transfer = prefiller.call(ask, theirs, {"do_remote_decode": True}, 1).kv_transfer_params
            result = to_result(decoder.call(ask, ours, transfer, 3))
            assert error(model, Stream(text, {"image": [image(ours)] * 2}), result, SINKS, 51) < TOLERANCE
            assert (take_counts(decoder).computed_prompt_tokens == 1) == (theirs == ours)


def assert_refused(engine, prompt, transfer, cause):
    (answer,) = decode(engine, prompt, transfer).outputs
    assert (answer.finish_reason, list(answer.token_ids)) == ("error", [])
    assert cause in engine.log


def test_a_decoder_without_the_prefiller_s_media_refuses(prefiller, decoder):
    prompt = random_tokens(100, seed=4)
    transfer = {**prefill(prefiller, prompt), "kv_policy_has_media": True}
    assert_refused(decoder, prompt, transfer, "saw media")


@pytest.mark.parametrize(
    ("policy", "our_cause", "their_cause"),
    [
        ({**POLICY, "window": 48}, "which has window=40.", "which has window=48."),
        (None, "does not run --kv-policy sink", "compatibility hash mismatch"),
    ],
)
def test_sides_with_different_settings_refuse_each_other(
    model, prefiller, decoder, policy, our_cause, their_cause
):
    prompt = random_tokens(100, seed=5)
    with side(model, "kv_both", policy) as other:
        assert_refused(decoder, prompt, prefill(other, prompt), our_cause)
        assert_refused(other, prompt, prefill(prefiller, prompt), their_cause)
