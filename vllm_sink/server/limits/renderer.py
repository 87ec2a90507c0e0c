"""Applies the limits on text wherever a renderer tokenises, online or offline.

vLLM tokenises a text of many times max_model_len in one call, in a small pool of threads that all requests
share, and goes on after the client has hung up.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from functools import cached_property, partial
from typing import Any, TypeVar

from vllm.renderers import BaseRenderer, ChatParams

from vllm_sink.server.admission import Admission
from vllm_sink.server.limits.sizes import Sizes
from vllm_sink.server.limits.text import Lanes, TextLimits, Work

T = TypeVar("T")

# Tokenising this much from nothing takes about a tenth of a second.
MIN_LONG_REQUEST_CHARS = 2**18

_work: ContextVar[Work | None] = ContextVar("work", default=None)


class LimitedRenderer(BaseRenderer):
    @cached_property
    def admission(self) -> Admission:
        admission = Admission.of(self)
        assert admission is not None
        return admission

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.admission.policy, self.model_config)

    @cached_property
    def tokenizes_while_rendering(self) -> bool:
        """Whether a chat becomes tokens without being one text first, which avoids the limits here."""
        config = self.model_config
        if (
            self.is_mistral_tokenizer
            or config.enable_prompt_embeds
            or config.hf_config.model_type == "gpt_oss"
        ):
            return True
        params = self.resolve_chat_params(ChatParams(chat_template_kwargs={"tokenize": False}))
        _, prompt = self.render_messages([{"role": "user", "content": "Hi"}], params)
        return "prompt_token_ids" in prompt

    async def run_off_loop(self, function: Callable[[], T], num_chars: int, has_media: bool = False) -> T:
        """Work on that much text in a thread. A long text's tokenising stops once nobody awaits it."""
        context, loop = copy_context(), asyncio.get_running_loop()
        if num_chars < MIN_LONG_REQUEST_CHARS and not has_media:
            return await loop.run_in_executor(self._executor, context.run, function)
        work = Work(self._lanes)
        context.run(_work.set, work)
        try:
            lane = self._lanes.media_requests if has_media else self._lanes.requests
            return await loop.run_in_executor(lane, context.run, function)
        finally:
            work.is_abandoned = True

    def decode_in_turn(self, step: Callable[[], T]) -> T:
        return work.decode_in_turn(step) if (work := _work.get()) else step()

    def text_limits(self, is_cut_into_words: bool = False) -> TextLimits:
        return TextLimits(self.admission, self.sizes, _work.get(), is_cut_into_words)

    def tokenizes_in_pieces(self, prompt: Any, params: Any) -> bool:
        """A subclass that does must pass the pieces through `text_limits` itself."""
        return False

    async def tokenize_prompts_async(self, prompts: Sequence[Any], params: Any) -> Any:
        # One job for all: vLLM would queue each of a thousand prompts ahead of the next request.
        num_chars = sum(len(text) for prompt in prompts if isinstance(text := prompt.get("prompt"), str))
        if not num_chars:
            return await super().tokenize_prompts_async(prompts, params)
        return await self.run_off_loop(partial(self.tokenize_prompts, prompts, params), num_chars)

    def _tokenize_text_prompt(self, prompt: Any, params: Any) -> Any:
        tokenize = partial(super()._tokenize_text_prompt, prompt, params)
        if self.tokenizes_in_pieces(prompt, params):
            return tokenize()
        return self.text_limits().run(tokenize, [prompt["prompt"]])

    @cached_property
    def _lanes(self) -> Lanes:
        lanes = Lanes(self.model_config.renderer_num_workers)
        self._resources.callback(lanes.shutdown)
        return lanes
