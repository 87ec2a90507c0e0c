"""vLLM's own block hashes of a long prompt, computed faster and remembered for the chat's next turn."""

import hashlib
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.engine import EngineCoreRequest, PrefixHashConfig

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy
from vllm_sink.speedups.memo import Memo

BLOCKS_PER_RUN = 256
# About 90 MiB.
REMEMBERED_HASHES = 2**20


class PromptHasher:
    def __init__(self, config: PrefixHashConfig) -> None:
        self._hash = get_hash_fn_by_name(config.hash_algo)
        self._first_parent = config.none_hash
        self._block_size = config.hash_block_size
        self._lookahead = config.num_lookahead_tokens
        self._runs: Memo[bytes] = Memo(REMEMBERED_HASHES)

    def hash_prompt(self, request: EngineCoreRequest) -> list[bytes] | None:
        """None for a short prompt, and for media or embeddings, whose keys differ from block to block."""
        if request.mm_features or request.prompt_embeds is not None:
            return None
        num_blocks = (len(request.prompt_token_ids) - self._lookahead) // self._block_size
        if num_blocks < BLOCKS_PER_RUN:
            return None
        tokens = np.ascontiguousarray(request.prompt_token_ids, dtype=np.int32)
        hashes: list[bytes] = []
        # The first block runs alone: its keys hold the cache salt, which the chain then carries.
        for end in (*range(1, num_blocks, BLOCKS_PER_RUN), num_blocks):
            start, stop = len(hashes) * self._block_size, end * self._block_size + self._lookahead
            extra_keys, _ = generate_block_hash_extra_keys(request, start, stop, 0)
            hashes += self._hash_run(
                hashes[-1] if hashes else self._first_parent, tokens[start:stop], extra_keys
            )
        return hashes

    def _hash_run(self, parent: bytes, tokens: np.ndarray, extra_keys: Any) -> tuple[bytes, ...]:
        key = (parent, extra_keys, hashlib.sha256(tokens.data).digest())
        if (hashes := self._runs.get(key)) is None:
            hashes = tuple(self._chain(parent, tokens.tolist(), extra_keys))
            self._runs.put(key, hashes)
        return hashes

    def _chain(self, parent: bytes, tokens: list[int], extra_keys: Any) -> Iterator[bytes]:
        size, hash_block = self._block_size, self._hash
        blocks = zip(*[iter(tokens)] * size, strict=False)
        # A draft model's hashes also cover the tokens that follow each block.
        following = [tokens[size + offset :: size] for offset in range(self._lookahead)]
        keys = zip(repeat(extra_keys), *following, strict=False) if following else repeat(extra_keys)
        for block, block_keys in zip(blocks, keys, strict=False):
            parent = hash_block((parent, block, block_keys))
            yield parent


def _preprocess(original: Original, core: Any, request: Any) -> Any:
    if not hasattr(core, "_prompt_hasher"):
        core._prompt_hasher = _make_hasher(core)
    if core._prompt_hasher is not None and request.block_hashes is None:
        request.block_hashes = core._prompt_hasher.hash_prompt(request)
    return original(core, request)


def _make_hasher(core: Any) -> PromptHasher | None:
    if core.prefix_hash_config is None or SinkPolicy.of(core.vllm_config) is None:
        return None
    return PromptHasher(core.prefix_hash_config)


RELIES_ON = (
    "vllm.v1.core.kv_cache_utils:get_request_block_hasher",
    "vllm.v1.core.kv_cache_utils:hash_block_tokens",
    "vllm.v1.core.kv_cache_utils:generate_block_hash_extra_keys",
)
PATCH = Patch(
    reason="vLLM hashes every prompt from its start, in the one thread through which all requests enter.",
    retire_when="The engine remembers the hashes of earlier turns.",
    is_required=False,
    wraps={"vllm.v1.engine.core:EngineCore.preprocess_add_request": _preprocess},
)
