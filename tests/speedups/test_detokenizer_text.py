"""vLLM's output processor gives the same outputs with a short working text as with the whole of it."""

import random

import pytest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor

from vllm_sink.speedups import detokenizer_text


@pytest.fixture(scope="module", params=["fast", "slow"])
def tokenizer(request, dummy):
    from transformers import ByT5Tokenizer

    return get_tokenizer(dummy.write()) if request.param == "fast" else ByT5Tokenizer()


def start(tokenizer, **params):
    processor = OutputProcessor(tokenizer, collect_stats=False)
    request = EngineCoreRequest("r", [70, 71], None, SamplingParams(**params), None, 0.0, None, None, None)
    request.external_req_id = "r"
    processor.add_request(request, None)
    return processor


def run(tokenizer, steps, last_reason, **params):
    processor, seen = start(tokenizer, **params), []
    for number, step in enumerate(steps, 1):
        reason = last_reason if number == len(steps) else None
        result = processor.process_outputs([EngineCoreOutput("r", list(step), finish_reason=reason)])
        for output in (request.outputs[0] for request in result.request_outputs):
            seen.append((output.text, list(output.token_ids), output.finish_reason, output.stop_reason))
    return seen


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_outputs_match_stock(tokenizer, kind, stock, monkeypatch):
    monkeypatch.setattr(detokenizer_text, "SHORT_TEXT", 3)
    stop_reasons = set()
    for seed in range(120):
        chance = random.Random(seed)
        text = "".join(chance.choices([" ba", "ke", " 🙂", " 你好", "\n", "lo"], k=60))
        tokens = iter(tokenizer.encode(text, add_special_tokens=False))
        steps = [
            [token, *(t for _, t in zip(range(chance.choice([0, 0, 3])), tokens, strict=False))]
            for token in tokens
        ]
        starts = chance.sample(range(len(text) // 2, len(text)), chance.randint(0, 2))
        params = {
            "output_kind": kind,
            "stop": [text[at : at + chance.randint(1, 25)] + chance.choice(["", "", "!"]) for at in starts],
            "include_stop_str_in_output": chance.random() < 0.5,
            "min_tokens": chance.choice([0, 40]),
            "max_tokens": 1000,
            "stream_interval": chance.choice([None, 7]),
        }
        reason = chance.choice([FinishReason.LENGTH, FinishReason.STOP])
        with stock():
            expected = run(tokenizer, steps, reason, **params)
        assert run(tokenizer, steps, reason, **params) == expected
        stop_reasons.add(type(expected[-1][-1]))
    assert stop_reasons == {str, type(None)}


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY])
def test_the_working_text_stays_short(tokenizer, kind, stock):
    processor = start(tokenizer, output_kind=kind, stop=["never"], max_tokens=10**6)
    tokens = tokenizer.encode(" bake 🙂" * 5, add_special_tokens=False)
    for _ in range(200):
        processor.process_outputs([EngineCoreOutput("r", list(tokens))])
    assert len(processor.request_states["r"].detokenizer.output_text) < detokenizer_text.SHORT_TEXT + 50
