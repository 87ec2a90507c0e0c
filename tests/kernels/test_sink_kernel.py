"""The sink kernels in Triton's interpreter, against float64."""

import pytest
import torch
from support.merge_case import CASES, check, forms

from vllm_sink.kernels.rotation import Rotation
from vllm_sink.kernels.sink_layer import Parts, Scratch, SinkLayer, Sinks, Step
from vllm_sink.kernels.tiling import parts_to_reserve


@pytest.mark.parametrize("name", CASES)
def test_every_form_matches_float64(name):
    for case in forms(CASES[name]):
        check(case)


@pytest.mark.parametrize("kv_heads", [1, 8])
def test_at_batch_1_no_program_walks_more_than_512_keys_of_an_8192_token_pin(kv_heads):
    pin, window, heads, head_size = 8192, 4096, 4 * kv_heads, 16
    scratch = Scratch(torch.device("cpu"))
    scratch.reserve(parts_to_reserve(heads, max_edge_tokens=1), head_size)
    scratch.sums.zero_()
    sinks = Sinks(torch.tensor([pin]).int(), pin, window, 2**17, Rotation(torch.zeros(0, dtype=torch.int64)))
    lengths = map(torch.IntTensor, ([0, 1], [2**15], [window]))
    step = Step(torch.zeros(1, 512, dtype=torch.int32), *lengths, max_query_len=1, has_edge=True)
    query, output = torch.zeros(2, 1, heads, head_size, dtype=torch.float16)
    cache = torch.zeros(1, kv_heads, 64, 2 * head_size, dtype=torch.float16)
    SinkLayer(sinks, scratch, 1.0).attend(
        query, cache, step, output, lambda: Parts(output, torch.zeros(heads, 1))
    )
    # Every score is zero, so a part's sum of weights counts its keys.
    assert scratch.sums.sum() == heads * pin
    assert scratch.sums.max() <= 512
