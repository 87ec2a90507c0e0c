"""Two real engines, a prefiller and a decoder, over NIXL on the loopback interface."""

import time

import pytest
from support.engine import Engine, sampling_params, to_result
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import scheduler_of
from support.server import free_port
from support.tiny import random_tokens

from connectors.chats import BLOCK, JUMPING_LENGTH, PINS, POLICY, SINKS, WINDOW, take_counts, two_group_model

pytestmark = pytest.mark.slow


def nixl_environment():
    return {
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }


def transfer_config(role, **options):
    # UCX's own threads would spin.
    extra = {"num_threads": 0}
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_connector_extra_config": extra, **options}


def side(model, role, policy=POLICY, **options):
    options = {"block_size": BLOCK, "max_num_batched_tokens": 128, **options}
    return Engine(model, policy, env=nixl_environment(), kv_transfer_config=transfer_config(role), **options)


def _generate(llm, prompt, pin, transfer, max_tokens):
    params = sampling_params(pin, max_tokens=max_tokens)
    params.extra_args = {**(params.extra_args or {}), "kv_transfer_params": transfer}
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]


def prefill(engine, prompt, pin=None, max_tokens=1):
    """What a router passes on to the decoder."""
    return engine.call(_generate, prompt, pin, {"do_remote_decode": True}, max_tokens).kv_transfer_params


def decode(engine, prompt, transfer, pin=None):
    return engine.call(_generate, prompt, pin, transfer, 3)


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


def refusal_of(output):
    assert output.outputs[0].finish_reason == "error" and not output.outputs[0].token_ids
    return output.error and output.error.message


def test_a_decoder_without_the_prefiller_s_media_refuses(prefiller, decoder):
    prompt = random_tokens(100, seed=4)
    transfer = {**prefill(prefiller, prompt), "kv_policy_has_media": True}
    assert "saw media" in refusal_of(decode(decoder, prompt, transfer))


@pytest.mark.parametrize(
    ("policy", "cause"), [({**POLICY, "window": 48}, "which has window=40."), (None, "does not run --kv-policy")]
)
def test_sides_with_different_settings_refuse_each_other(model, prefiller, decoder, policy, cause):
    prompt = random_tokens(100, seed=5)
    with side(model, "kv_both", policy) as other:
        assert cause in refusal_of(decode(decoder, prompt, prefill(other, prompt)))
        message = refusal_of(decode(other, prompt, prefill(prefiller, prompt)))
        assert "which has window=48." in message if policy else "compatibility hash mismatch" in other.log
