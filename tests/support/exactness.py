"""Compares what an engine reported with the oracle."""

import torch

from support.oracle import oracle_logprobs

# Float32 rounding on the tiny models is about 1e-5; a window that is one token off gives 1e-1.
TOLERANCE = 2e-4


def oracle_errors(model, result, sink_tokens, window, **options):
    """The differences between the result's logprobs and the oracle's for the same tokens."""
    token_ids = result.token_ids
    rows = oracle_logprobs(model, token_ids[:-1], sink_tokens, window, **options)
    expected = rows.gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0]
    reported = torch.tensor(result.prompt_logprobs + result.output_logprobs)
    assert len(result.output_logprobs) == len(result.output) > 0
    return (reported - expected[-len(reported) :]).abs()


def oracle_error(model, result, sink_tokens, window, **options):
    return oracle_errors(model, result, sink_tokens, window, **options).max().item()


def assert_exact(model, result, sink_tokens, window, **options):
    assert oracle_error(model, result, sink_tokens, window, **options) < TOLERANCE


def assert_exact_with_fp8(model, result, sink_tokens, window, scale=1.0):
    """The odd value that lies between two fp8 numbers rounds either way, so the median is what is exact."""

    def rounded(heads):
        return (heads / scale).to(torch.float8_e4m3fn).float() * scale

    errors = oracle_errors(model, result, sink_tokens, window, kv_transform=rounded)
    assert errors.median() < TOLERANCE
    assert errors.max() < oracle_errors(model, result, sink_tokens, window).mean()
