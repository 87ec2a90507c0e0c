"""Make a long request give way before each stage that holds the interpreter.

Target: `HfRenderer.render_messages_async` and `AsyncLLM.add_request`.
Reason: several long turns otherwise run back to back on the event loop and fill the renderer's threads,
while a short request waits for all of them.
Retire when: vLLM parses and renders only the new messages of a chat.
"""

from collections.abc import Callable
from typing import Any

from vllm.renderers.hf import HfRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_sink.frontend.right_of_way import give_way, long_stage
from vllm_sink.patches import wrap

# Below these a stage takes about a millisecond. A large body may hold thousands of such small prompts.
MANY_MESSAGES, MANY_TOKENS = 128, 2**16


def install() -> None:
    wrap(HfRenderer, "render_messages_async", _render)
    wrap(AsyncLLM, "add_request", _add_request)


async def _render(original: Callable[..., Any], self: Any, messages: Any, params: Any) -> Any:
    if len(messages) >= MANY_MESSAGES:
        if not self.model_config.supports_multimodal_inputs:
            async with long_stage():
                return await original(self, messages, params)
        # Rendering may wait for a download.
        await give_way()
    return await original(self, messages, params)


async def _add_request(
    original: Callable[..., Any], self: Any, request_id: str, prompt: Any, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(prompt, dict) and len(prompt.get("prompt_token_ids") or ()) >= MANY_TOKENS:
        await give_way()
    return await original(self, request_id, prompt, *args, **kwargs)
