"""Reuse the tokenisation of a chat's earlier turns, and keep long texts off the threads of short ones."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cached_property
from typing import Any

from vllm.inputs import TokensPrompt
from vllm.renderers.hf import BaseHfRenderer

from vllm_sink.compat.patch import Patch
from vllm_sink.policy import SinkPolicy
from vllm_sink.speedups.piece_tokenizer import PieceTokenizer
from vllm_sink.speedups.text_cuts import Cuts

# Low enough that a system prompt, which is tokenised once more to find its pin, is remembered.
MIN_REUSED_CHARS = 256
# Tokenising this much from nothing takes about a fifth of a second.
MIN_OWN_THREAD_CHARS = 2**18
MIN_REMEMBERED_TOKENS = 2**24

# The cache salt of the request being rendered, in a tuple. None where nobody has said whose text it is.
_salt: ContextVar[tuple[object] | None] = ContextVar("salt", default=None)


class LongPrompts:
    def __init__(self, renderer: Any, policy: SinkPolicy) -> None:
        cuts = Cuts.of(renderer.tokenizer)
        capacity = max(MIN_REMEMBERED_TOKENS, 2 * policy.stream_limit)
        self._pieces = PieceTokenizer(renderer.tokenizer, cuts, capacity) if cuts else None
        self._renderer = renderer
        self._threads = ThreadPoolExecutor(renderer.model_config.renderer_num_workers, "long_prompts")
        renderer._resources.callback(self._threads.shutdown, wait=False)

    def tokenize_async(self, prompt: Any, params: Any) -> asyncio.Future[Any]:
        renderer = self._renderer
        threads = self._threads if len(prompt["prompt"]) >= MIN_OWN_THREAD_CHARS else renderer._executor
        context = copy_context()
        return asyncio.get_running_loop().run_in_executor(
            threads, lambda: context.run(renderer._tokenize_text_prompt, prompt, params)
        )

    def reused_ids(self, prompt: Any, params: Any) -> list[int] | None:
        """The ids of a text prompt, or None where vLLM must tokenise it."""
        text, salt = prompt["prompt"], _salt.get()
        if (
            self._pieces is None
            or salt is None
            or len(text) < MIN_REUSED_CHARS
            or _needs_more_than_ids(params)
        ):
            return None
        max_length = params.get_encode_kwargs().get("max_length")
        if max_length is not None and max_length <= self._pieces.num_special_tokens:
            return None
        # Offline prompts carry their own salt, which may be any object.
        scope = repr((*salt, prompt.get("cache_salt")))
        return self._pieces.encode(text, scope, params.add_special_tokens, max_length)


def _needs_more_than_ids(params: Any) -> bool:
    """Whether vLLM wants each token's offsets, or to know which tokens the tokenizer added."""
    is_sliced_later = params.truncation_side is not None and params.add_special_tokens
    wants_mask = params.truncate_prompt_tokens is not None and (
        params.needs_detokenization or is_sliced_later
    )
    return wants_mask or params.return_token_offsets


class ReusingRenderer(BaseHfRenderer):
    def render_chat(self, *args: Any, **kwargs: Any) -> Any:
        with self._reusing_tokens(**kwargs):
            return super().render_chat(*args, **kwargs)

    async def render_chat_async(self, *args: Any, **kwargs: Any) -> Any:
        with self._reusing_tokens(**kwargs):
            return await super().render_chat_async(*args, **kwargs)

    def render_cmpl(self, *args: Any, **kwargs: Any) -> Any:
        with self._reusing_tokens(**kwargs):
            return super().render_cmpl(*args, **kwargs)

    async def render_cmpl_async(self, *args: Any, **kwargs: Any) -> Any:
        with self._reusing_tokens(**kwargs):
            return await super().render_cmpl_async(*args, **kwargs)

    def _tokenize_prompt(self, prompt: Any, params: Any) -> Any:
        ids = self._long_prompts.reused_ids(prompt, params)
        return (
            super()._tokenize_prompt(prompt, params)
            if ids is None
            else TokensPrompt(prompt_token_ids=ids, **prompt)
        )

    @cached_property
    def _long_prompts(self) -> LongPrompts:
        """Built on first use, when a model's own renderer has finished setting its tokenizer up."""
        policy = SinkPolicy.of(self.config)
        assert policy is not None
        return LongPrompts(self, policy)

    @contextmanager
    def _reusing_tokens(
        self, prompt_extras: dict[str, Any] | None = None, skip_mm_cache: bool = False, **_: Any
    ) -> Iterator[None]:
        self._tokenize_text_prompt_async = self._long_prompts.tokenize_async
        # Routes that only count or return tokens skip caches. Some take no salt, so they must leave no trace.
        token = _salt.set(None if skip_mm_cache else ((prompt_extras or {}).get("cache_salt"),))
        try:
            yield
        finally:
            _salt.reset(token)


RELIES_ON = (
    "vllm.renderers.base:BaseRenderer._tokenize_text_prompt",
    "vllm.renderers.hf:tokenize_prompt",
    "vllm.renderers.params:TokenizeParams.get_encode_kwargs",
)
PATCH = Patch(
    reason="vLLM tokenises the whole chat on every turn, in a small pool of threads that all requests share.",
    retire_when="The renderer has a tokenisation cache.",
    is_required=False,
    renderer=ReusingRenderer,
    changes=("vllm.renderers.base:BaseRenderer.__init__",),
)
