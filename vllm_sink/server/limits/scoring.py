"""Tokenises the texts of `/generative_scoring` in the renderer, and counts its prompts before they exist."""

from typing import Any

from vllm.renderers import TokenizeParams

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.limits.renderer import LimitedRenderer
from vllm_sink.server.limits.sequences import check_totals

_SCORING = "vllm.entrypoints.generate.generative_scoring.serving:ServingGenerativeScoring"


async def _token_ids(renderer: Any, inputs: list[Any], add_special_tokens: bool) -> list[list[int]]:
    if not isinstance(inputs[0], str):
        return inputs
    params = TokenizeParams(max_total_tokens=None, add_special_tokens=add_special_tokens)
    prompts = await renderer.tokenize_prompts_async([{"prompt": text} for text in inputs], params)
    return [prompt["prompt_token_ids"] for prompt in prompts]


async def _build_prompts(original: Original, self: Any, request: Any, *args: Any) -> Any:
    if isinstance(renderer := self.renderer, LimitedRenderer):
        (query,) = await _token_ids(renderer, [request.query], request.add_special_tokens)
        check_totals(renderer, len(request.items), len(request.items) * len(query), "items")
        items = await _token_ids(renderer, request.items, add_special_tokens=False)
        request = request.model_copy(update={"query": query, "items": items})
    return await original(self, request, *args)


PATCH = Patch(
    reason="The route tokenises texts of any size on the event loop, and copies the query for each item.",
    retire_when="The route tokenises through the renderer, and limits its items.",
    is_required=True,
    wraps={f"{_SCORING}._build_prompts": _build_prompts},
)
