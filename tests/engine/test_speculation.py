"""Every method of speculation that the policy accepts, against the oracle and between tenants."""

from types import SimpleNamespace

import pytest
from support import drafts
from support.engine import Engine, sampling_params
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import generate_with_poison, scheduler_of
from support.tiny import random_tokens, tiny_model

from vllm_sink.startup.speculation import TESTED_METHODS

SINKS, WINDOW, BLOCK, DRAFTS = 5, 40, 4, 3
POLICY = {"sink_tokens": SINKS, "window": WINDOW}
# The first starts to evict while it decodes, and the last passes the horizon.
PROMPTS = [random_tokens(length, length) for length in (30, 150, 700)]
PINS = [SINKS, 20, 9]
SECRET = list(range(100, 130))
# Builders in `support.drafts`.
SETUPS = [*TESTED_METHODS, "mtp_of_three_modules", "gemma4_assistant"]
QUICK_SETUPS = ("ngram", "suffix", "draft_model", "eagle3", "mtp")


def speculate(model, speculation, **options):
    """Small blocks put many rejections at a block's edge."""
    config = {"num_speculative_tokens": DRAFTS, **speculation}
    options = {"block_size": BLOCK, "disable_log_stats": False, "max_num_batched_tokens": 128, **options}
    return Engine(model, POLICY, speculative_config=config, **options)


def draft_counts(llm):
    values = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return values["vllm:spec_decode_num_draft_tokens"], values["vllm:spec_decode_num_accepted_tokens"]


def check_streams(engine, model, prompts=PROMPTS, poisons=True):
    """Compares streams with the oracle, and returns the share of drafts that were accepted."""
    before = engine.call(draft_counts)
    if poisons:
        results, _, _ = engine.call(generate_with_poison, prompts, 32, False, PINS)
    else:
        results = engine.generate(prompts, pins=PINS, max_tokens=32)
    for result in results:
        pin = PINS[prompts.index(result.prompt)]
        assert_exact(model, result, pin, WINDOW)
        assert oracle_error(model, result, pin, WINDOW + 1) > 10 * TOLERANCE
    drafted, accepted = (now - then for now, then in zip(engine.call(draft_counts), before, strict=True))
    return accepted / drafted


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK_SETUPS else pytest.mark.slow) for name in SETUPS],
)
def setup(request, tmp_path_factory):
    model, speculation = getattr(drafts, request.param)(tmp_path_factory.mktemp(request.param))
    with speculate(model, speculation) as engine:
        yield SimpleNamespace(name=request.param, engine=engine, model=model)


def test_accepted_and_rejected_drafts_leave_answers_exact(setup):
    # After a rejection its modules read slots that were never written, in stock vLLM too.
    poisons = setup.name != "mtp_of_three_modules"
    assert 0.05 < check_streams(setup.engine, setup.model, poisons=poisons) < 0.95


def test_the_next_turn_resumes_from_the_reply(setup):
    (first,) = setup.engine.generate([random_tokens(150, seed=1)], max_tokens=12)
    (second,) = setup.engine.generate([first.token_ids + random_tokens(5)], max_tokens=4)
    assert second.num_cached_tokens >= len(first.token_ids) - BLOCK - DRAFTS
    assert_exact(setup.model, second, SINKS, WINDOW)


def scored_after_a_secret(llm, pads=False):
    """The tokens in a prompt's logprobs, when it takes the worker's row of another tenant's longer prompt."""
    engine, scheduler = llm.llm_engine, scheduler_of(llm)

    def run(name, tokens, salt, **sampling):
        engine.add_request(
            name, {"prompt_token_ids": tokens, "cache_salt": salt}, sampling_params(**sampling)
        )
        while True:
            for output in engine.step():
                if output.request_id == name and output.outputs[0].token_ids:
                    return output

    lookup = scheduler.dynamic_sd_lookup
    if pads:
        scheduler.dynamic_sd_lookup = None
    run("decoding", random_tokens(8), "bystander", max_tokens=100)
    run("secret", SECRET, "owner")
    output = run("scored", [7], "reader", prompt_logprobs=0)
    engine.abort_request(["decoding"])
    scheduler.dynamic_sd_lookup = lookup
    return [token for entry in output.prompt_logprobs if entry for token in entry]


def test_a_one_token_prompt_returns_no_token_of_another_request(setup):
    assert setup.engine.call(scored_after_a_secret) == []
    # The control: with vLLM's padding, the same requests do leak.
    assert setup.engine.call(scored_after_a_secret, True) == SECRET[1 : 1 + DRAFTS]


def test_a_draft_equal_to_the_target_is_always_accepted():
    """Only if the draft attends to the same pins and window."""
    model = tiny_model()
    with speculate(model, {"method": "draft_model", "model": model}) as engine:
        assert check_streams(engine, model) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [drafts.eagle_mirror, drafts.mtp_mirror, drafts.mtp_mirror_of_three_modules]
)
def test_a_head_equal_to_the_target_is_always_accepted(build, tmp_path):
    """A head reads ahead in the text, so it sees the target's pin only if that repeats one token.

    MTP blanks its first token, as the padding token's embedding does.
    """
    model, speculation = build(tmp_path)
    first = 0 if speculation["method"] == "mtp" else 7
    prompts = [[first] + [7] * (pin + DRAFTS) + random_tokens(60 * pin, pin) for pin in PINS]
    with speculate(model, speculation) as engine:
        assert check_streams(engine, model, prompts) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("speculation", "options"),
    [
        ({}, {"async_scheduling": False}),
        ({"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 8, 1)]}, {}),
    ],
    ids=["without async scheduling", "with fewer drafts in larger batches"],
)
def test_other_ways_to_schedule_drafts(speculation, options, tmp_path):
    model, ngram = drafts.ngram(tmp_path)
    with speculate(model, ngram | speculation, **options) as engine:
        assert 0.05 < check_streams(engine, model) < 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "parallelism"),
    [(drafts.eagle3, "tensor_parallel_size"), (drafts.mtp, "pipeline_parallel_size")],
)
def test_two_ranks(build, parallelism, tmp_path):
    model, speculation = build(tmp_path)
    with speculate(model, speculation, **{parallelism: 2}) as engine:
        assert 0.05 < check_streams(engine, model, poisons=False) < 0.95


@pytest.mark.slow
def test_a_draft_with_yarn_does_not_shorten_streams(tmp_path):
    """An engine core in its own process validates the config again."""
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 128}
    model, speculation = drafts.eagle(tmp_path, rope_parameters=yarn)
    with speculate(model, speculation, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as engine:
        check_streams(engine, model, poisons=False)
        # Once, to fit the cache to the draft. A second time would cut the stream limit.
        assert engine.log.count("reducing max_model_len to 256") == 1


def accepted_when_repeated(llm, prompt, salts):
    """How many drafts are accepted for the last of several equal requests."""
    for salt in salts:
        _, before = draft_counts(llm)
        inputs = {"prompt_token_ids": prompt, **({"cache_salt": salt} if salt else {})}
        llm.generate([inputs], sampling_params(max_tokens=12), use_tqdm=False)
    return draft_counts(llm)[1] - before


@pytest.mark.slow
def test_suffix_drafts_never_come_from_a_salted_answer():
    """Otherwise the speed of an answer would tell whether another tenant got the same one."""
    with speculate(tiny_model(), {"method": "suffix", "suffix_decoding_max_tree_depth": 4}) as engine:
        prompt = random_tokens(10)
        alone = engine.call(accepted_when_repeated, prompt, ["owner"])
        assert engine.call(accepted_when_repeated, prompt, ["owner", "reader"]) == alone
        assert engine.call(accepted_when_repeated, prompt, [None, None]) > alone + DRAFTS
