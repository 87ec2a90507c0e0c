"""Compares what an engine reported with the oracle."""

import torch

from support.oracle import oracle_logprobs

# Float32 rounding on the tiny models is about 1e-5; a window that is one token off gives 1e-1.
TOLERANCE = 2e-4


def oracle_error(model, result, sink_tokens, window, **options):
    """The largest difference between the result's logprobs and the oracle's for the same tokens."""
    token_ids = result.token_ids
    rows = oracle_logprobs(model, token_ids[:-1], sink_tokens, window, **options)
    expected = rows.gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0]
    reported = torch.tensor(result.prompt_logprobs + result.output_logprobs)
    assert len(result.output_logprobs) == len(result.output) > 0
    return (reported - expected[-len(reported) :]).abs().max().item()


def assert_exact(model, result, sink_tokens, window, **options):
    assert oracle_error(model, result, sink_tokens, window, **options) < TOLERANCE
