"""Streaming-input requests: one stream of tokens that arrives in chunks, each with its own parameters."""

import copy
from collections.abc import AsyncGenerator

from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import SamplingParams

from vllm_sink.frontend.admission import Admission
from vllm_sink.frontend.options import with_pin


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
