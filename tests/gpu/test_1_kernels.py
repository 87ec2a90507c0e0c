"""The compiled sink kernels against float64. The files are numbered so that the cheapest runs first."""

from dataclasses import replace

import pytest
import torch
from support.devices import gpu_generation
from support.engine import Remote
from support.merge_case import CASES, check, forms

pytestmark = pytest.mark.gpu


def check_on_gpu(case):
    if case.is_fp8 and torch.cuda.get_device_capability() < (8, 9):
        case = replace(case, is_fp8=False, has_fp8_query=False)
    half = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    check(case, "cuda")
    for form in forms(replace(case, dtype=half)):
        check(form, "cuda")


@pytest.fixture(scope="module")
def gpu():
    with Remote(on_gpu=True) as child:
        yield child


@pytest.mark.parametrize("name", CASES)
def test_every_form_matches_float64(gpu, name):
    gpu.call(check_on_gpu, CASES[name])


def log_sum_exp_errors(num_queries, num_splits):
    from vllm.v1.attention.backends.fa_utils import flash_attn_varlen_func, get_flash_attn_version

    torch.manual_seed(0)
    query, keys, values = (torch.randn(size, 2, 64).cuda().bfloat16() for size in (num_queries, 1024, 1024))
    logits = torch.tensor([8.0, 9.0]).cuda().bfloat16()
    _, lse = flash_attn_varlen_func(
        query,
        keys.view(-1, 128, 2, 64),
        values.view(-1, 128, 2, 64),
        max_seqlen_q=num_queries,
        cu_seqlens_q=torch.tensor([0, num_queries]).cuda().int(),
        max_seqlen_k=1024,
        seqused_k=torch.tensor([1024]).cuda().int(),
        block_table=torch.arange(8).cuda().int()[None],
        causal=True,
        s_aux=logits,
        num_splits=num_splits,
        fa_version=get_flash_attn_version(),
        return_softmax_lse=True,
    )
    keys_alone = (torch.einsum("hd,khd->hk", query[-1].float(), keys.float()) / 8).logsumexp(-1)
    return [(lse[:, -1] - x).abs().max().item() for x in (keys_alone.logaddexp(logits.float()), keys_alone)]


@pytest.mark.parametrize(("num_queries", "num_splits"), [(1, 1), (1, 4), (200, 1)])
def test_flash_attention_counts_learned_sink_logits_in_its_log_sum_exp(gpu, num_queries, num_splits):
    if int(gpu_generation()) not in (9, 10):
        pytest.skip("FlashAttention has no learned sink logits on this GPU")
    with_logits, without = gpu.call(log_sum_exp_errors, num_queries, num_splits)
    assert with_logits < 0.02 < without
