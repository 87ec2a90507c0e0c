"""The oracle judges the product, so it is checked against the paper's own code and Hugging Face's."""

import pytest
import torch
from families import SERVED, make_model
from support.golden import load_golden
from support.oracle import oracle_logprobs
from support.tiny import random_tokens


def golden_error(name, num_tokens, **controls):
    golden = load_golden(name)
    tokens = golden["token_ids"][:num_tokens]
    settings = {"sink_tokens": golden["sink_tokens"], "window": golden["window"], **controls}
    logprobs = oracle_logprobs(golden["model"], tokens, **settings)[range(num_tokens - 1), tokens[1:]]
    return (logprobs - torch.tensor(golden["logprobs"][: num_tokens - 1])).abs().max()


def test_matches_the_papers_code():
    assert golden_error("smollm2-135m-instruct-s4-w124", 200) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tolerance"), [("smollm2-135m-instruct-s16-w240", 1e-3), ("pythia-160m-s16-w112", 1e-2)]
)
def test_matches_the_papers_code_with_other_settings(name, tolerance):
    assert golden_error(name, 320) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("control", [{"rerotate": False}, {"sink_tokens": 0}, {"window": 123}])
def test_controls_differ_from_the_papers_code(control):
    assert golden_error("smollm2-135m-instruct-s4-w124", 200, **control) > 1e-2


@pytest.mark.parametrize("family", SERVED)
def test_is_plain_attention_while_the_text_fits(family):
    model, tokens = make_model(*SERVED[family]), random_tokens(48)
    plain = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
    torch.testing.assert_close(oracle_logprobs(model, tokens, 5, 43), plain, atol=1e-4, rtol=0)


def test_one_layer_sees_the_sinks_and_the_window_as_one_short_text():
    model_type, settings = SERVED["llama2"]
    model, tokens = make_model(model_type, {**settings, "num_hidden_layers": 1}), random_tokens(100)
    plain = model(torch.tensor([tokens[:5] + tokens[-20:]])).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(oracle_logprobs(model, tokens, 5, 20)[-1], plain, atol=1e-4, rtol=0)


def test_sinks_are_never_further_away_than_the_trained_length():
    model_type, settings = SERVED["llama2"]
    model, tokens = make_model(model_type, {**settings, "num_hidden_layers": 1}), random_tokens(200)
    # The query stands at 63, the window ends there, and the 30 sinks overlap its start.
    positions = torch.cat((torch.arange(30), torch.arange(14, 64)))[None]
    text = torch.tensor([tokens[:30] + tokens[-50:]])
    plain = model(text, position_ids=positions, attention_mask=torch.ones_like(text)).logits[0, -1]
    torch.testing.assert_close(
        oracle_logprobs(model, tokens, 30, 50)[-1], plain.log_softmax(-1), atol=1e-4, rtol=0
    )
