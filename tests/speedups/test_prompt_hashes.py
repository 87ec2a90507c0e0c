"""Remembered block hashes are the ones that vLLM computes."""

import random

import numpy as np
import pytest
from support.engine import Engine
from support.tiny import tiny_model
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import EngineCoreRequest, PrefixHashConfig
from vllm.v1.request import Request

from vllm_sink.speedups import prompt_hashes
from vllm_sink.speedups.prompt_hashes import PromptHasher

TOKENS = random.Random(0).choices(range(200_000), k=400)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(prompt_hashes, "BLOCKS_PER_RUN", 4)
    monkeypatch.setattr(kv_cache_utils, "NONE_HASH", b"none" * 8, raising=False)


def request(tokens, salt=None, lora=None):
    return EngineCoreRequest("r", tokens, None, SamplingParams(), None, 0.0, lora, salt, None)


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor"])
@pytest.mark.parametrize(("block_size", "lookahead"), [(16, 0), (16, 1), (8, 3), (2, 5)])
def test_hashes_are_vllms(algorithm, block_size, lookahead):
    hasher = PromptHasher(PrefixHashConfig(algorithm, block_size, kv_cache_utils.NONE_HASH, lookahead))
    stock = kv_cache_utils.get_request_block_hasher(block_size, get_hash_fn_by_name(algorithm), lookahead)
    chance = random.Random(1)
    for _ in range(60):
        tokens = TOKENS[: chance.randrange(80, 400)]
        tokens[chance.randrange(len(tokens))] += chance.randint(0, 1)
        lora = chance.choice([None, LoRARequest("adapter", 1, "path")])
        asked = request(chance.choice([list, np.int32])(tokens), chance.choice([None, "a", "b"]), lora)
        assert hasher.hash_prompt(asked) == Request.from_engine_core_request(asked, stock).block_hashes


def test_a_later_turn_hashes_only_its_end_and_salts_share_nothing():
    hasher, hashed = PromptHasher(PrefixHashConfig("sha256", 4, kv_cache_utils.NONE_HASH)), []
    hash_block = hasher._hash
    hasher._hash = lambda block: hashed.append(block) or hash_block(block)
    for tokens, salt, num_hashed in [(TOKENS[:380], "a", 95), (TOKENS, "a", 7), (TOKENS, "b", 100)]:
        hashed.clear()
        hasher.hash_prompt(request(tokens, salt))
        assert len(hashed) == num_hashed


def test_prompts_with_media_are_left_to_vllm():
    asked = request(TOKENS)
    asked.mm_features = [object()]
    assert PromptHasher(PrefixHashConfig("sha256", 4, kv_cache_utils.NONE_HASH)).hash_prompt(asked) is None


def test_a_real_engine_resumes_a_long_prompt_after_its_reply():
    """The reply is hashed by vLLM and found again through our hashes."""
    prompt = random.Random(2).choices(range(3, 256), k=5000)
    with Engine(tiny_model(), {"window": 60, "sink_tokens": 4}) as engine:
        (first,) = engine.generate([prompt], max_tokens=40)
        (second,) = engine.generate([[*first.token_ids, 7]], max_tokens=2)
        num_runs = engine.call(
            lambda llm: len(llm.llm_engine.engine_core.engine_core._prompt_hasher._runs._entries)
        )
        engine.call(lambda llm: llm.reset_prefix_cache())
        (fresh,) = engine.generate([second.prompt], max_tokens=2)
    assert num_runs == 4
    assert second.num_cached_tokens == 5024
    assert second.output_logprobs == pytest.approx(fresh.output_logprobs, abs=1e-4)
