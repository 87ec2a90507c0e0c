"""Streaming-input requests: one stream of tokens that arrives in chunks, each with its own parameters."""

import copy
from collections.abc import AsyncGenerator
from typing import Any

from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.admission import Admission
from vllm_sink.server.options import with_pin


def closing_params(session_params: SamplingParams) -> SamplingParams:
    """For the one-token request that ends a session. It computes nothing, and has no messages to pin."""
    params = copy.copy(session_params)
    params.extra_args = with_pin(params.extra_args, 0)
    return params


async def keep_first_pin(
    admission: Admission, chunks: AsyncGenerator[StreamingInput, None], session_params: SamplingParams
) -> AsyncGenerator[StreamingInput, None]:
    """What is cached was computed under the first chunk's pin, so no later chunk may change it."""
    pin = None
    async for chunk in chunks:
        params = copy.copy(chunk.sampling_params or session_params)
        if pin is None:
            extra_args = {**(session_params.extra_args or {}), **(params.extra_args or {})}
            pin = admission.endless_pin(chunk.prompt if isinstance(chunk.prompt, dict) else {}, extra_args)
        params.extra_args = with_pin(params.extra_args, pin)
        yield StreamingInput(chunk.prompt, params)


async def _freeze_pin(
    original: Original, self: AsyncLLM, request_id: str, chunks: Any, params: Any, *args: Any
) -> Any:
    if isinstance(params, SamplingParams) and (admission := Admission.of(self.renderer)):
        chunks, params = keep_first_pin(admission, chunks, params), closing_params(params)
    return await original(self, request_id, chunks, params, *args)


PATCH = Patch(
    reason="Each chunk replaces the request's sampling parameters, and the pin travels in them.",
    retire_when="Per-request arguments last for a whole session.",
    is_required=True,
    wraps={"vllm.v1.engine.async_llm:AsyncLLM._add_streaming_input_request": _freeze_pin},
)
