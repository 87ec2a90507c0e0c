"""Reuse the tokenisation of a chat's earlier turns, and keep long texts off the threads of short ones.

Target: `BaseHfRenderer._tokenize_prompt`; and the four `BaseRenderer.render_*` methods, which know the salt.
Reason: vLLM tokenises the whole chat on every turn, in a pool of four threads that all requests share.
Retire when: the renderer has a tokenisation cache.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.inputs import TokensPrompt
from vllm.renderers.base import BaseRenderer
from vllm.renderers.hf import BaseHfRenderer

from vllm_sink.frontend.long_prompts import LongPrompts, reusing_tokens
from vllm_sink.patches import wrap
from vllm_sink.policy import SinkPolicy


def install() -> None:
    for name in ("render_chat", "render_cmpl"):
        wrap(BaseRenderer, name, _render)
        wrap(BaseRenderer, f"{name}_async", _render_async)
    wrap(BaseHfRenderer, "_tokenize_prompt", _tokenize_prompt)


def _render(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    with _scope(self, **kwargs):
        return original(self, *args, **kwargs)


async def _render_async(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    with _scope(self, **kwargs):
        return await original(self, *args, **kwargs)


def _scope(
    renderer: Any, prompt_extras: dict[str, Any] | None = None, skip_mm_cache: bool = False, **_: Any
) -> AbstractContextManager[None]:
    if not hasattr(renderer, "_long_prompts"):
        policy = SinkPolicy.of(renderer.config)
        renderer._long_prompts = LongPrompts(renderer, policy) if policy else None
        if policy:
            renderer._tokenize_text_prompt_async = renderer._long_prompts.tokenize_async
    # Routes that only count or return tokens skip caches. Some take no salt, so they must leave no trace.
    return nullcontext() if skip_mm_cache else reusing_tokens((prompt_extras or {}).get("cache_salt"))


def _tokenize_prompt(original: Callable[..., Any], self: Any, prompt: Any, params: Any) -> Any:
    long_prompts = getattr(self, "_long_prompts", None)
    ids = long_prompts.reused_ids(prompt, params) if long_prompts else None
    return original(self, prompt, params) if ids is None else TokensPrompt(prompt_token_ids=ids, **prompt)
