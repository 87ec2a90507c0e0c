"""Each form of CPU mode's attention against float64."""

import pytest
import torch

from vllm_sink.cpu.dense_attention import MIN_PRODUCT_QUERIES, attend
from vllm_sink.cpu.tiles import HIDDEN

SCALE = 48**-0.5


@pytest.mark.parametrize("cap", [None, 30.0])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("num_queries", [3, MIN_PRODUCT_QUERIES])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 3e-2)])
def test_large_scores_keep_their_differences(dtype, tolerance, num_queries, is_masked, cap):
    torch.manual_seed(0)
    query, key, value = torch.randn(2, 6, num_queries, 48), *torch.randn(2, 2, 2, 200, 48)
    # As the biases of Qwen2's keys do, this lifts all scores to where bfloat16 has steps of 2.
    query[..., 0] = key[..., 0] = 50
    query, key, value = (heads.to(dtype) for heads in (query, key, value))
    mask = (torch.rand(2, 1, num_queries, 200) < 0.5) * torch.tensor(HIDDEN) if is_masked else None

    output, log_sum = attend(query, key, value, mask, SCALE, cap)

    scores = query.double() @ key.double().repeat_interleave(3, 1).mT * SCALE
    scores = (cap * (scores / cap).tanh() if cap else scores) + (mask if is_masked else 0)
    assert (output - scores.softmax(-1) @ value.double().repeat_interleave(3, 1)).abs().max() < tolerance
    assert (log_sum - scores.logsumexp(-1)).abs().max() < tolerance
