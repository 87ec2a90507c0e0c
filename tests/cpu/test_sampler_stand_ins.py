"""CPU mode's shortcuts in the sampler give what the plain forms give."""

import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_sink.cpu.operators import mask_top_k_top_p
from vllm_sink.cpu.sampler_kernels import PIECE_ELEMENTS, logprobs_of, ranks_of


def logits_with_ties(num_rows, vocab_size):
    return (3 * torch.randn(num_rows, vocab_size, generator=torch.Generator().manual_seed(0))).bfloat16()


@pytest.mark.parametrize("k", [None, [1, 40, 500], [7, 5000, 40]])
@pytest.mark.parametrize("p", [None, [0.9, 0.5, 1.0]])
def test_top_k_and_top_p_keep_the_same_logits(k, p):
    logits = logits_with_ties(3, 5000)
    k, p = (values and torch.tensor(values) for values in (k, p))
    expected = apply_top_k_top_p_pytorch(logits.float(), k, p)
    assert torch.equal(mask_top_k_top_p(None, logits, k, p), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logprobs_and_ranks_span_several_pieces(dtype):
    logits = logits_with_ties(7, PIECE_ELEMENTS // 3).to(dtype)
    untouched, token_ids = logits.clone(), torch.arange(14).view(7, 2) * 1000
    logprobs, ranks = torch.empty(7, 2), torch.empty(7, dtype=torch.int64)
    logprobs_of(logprobs, logits, logits.stride(0), token_ids)
    ranks_of(ranks, logits, logits.stride(0), token_ids[:, 0])
    torch.testing.assert_close(logprobs, logits.double().log_softmax(-1).gather(1, token_ids).float())
    assert torch.equal(ranks, (logits >= logits.gather(1, token_ids[:, :1])).sum(-1))
    assert torch.equal(logits, untouched)
