"""Attention that is divided among threads, which the rest of the suite does without."""

import torch
from support.engine import Engine
from support.exactness import assert_exact
from support.inside import generate_with_poison
from support.tiny import random_tokens, tiny_model

POLICY = {"sink_tokens": 4, "window": 31}


def _use_three_threads():
    from vllm_sink.cpu import tiles

    torch.set_num_threads(3)
    tiles.MIN_PART_KEYS = 4


def _count_parts(llm):
    from vllm_sink.cpu.tiles import Batch, CacheShape

    batch = Batch(torch.tensor([0, 1]), torch.tensor([40]), torch.ones(1, 3, dtype=torch.int32))
    return batch.tiles(CacheShape(16, 16, 1), POLICY["window"], None, False)[0].window.num_parts


def test_a_lone_decode_in_parts_is_exact():
    with Engine(model := tiny_model(), POLICY, setup=_use_three_threads) as engine:
        assert engine.call(_count_parts) == 3
        (result,), _, _ = engine.call(generate_with_poison, [random_tokens(5)], 40, True)
    assert_exact(model, result, **POLICY)
