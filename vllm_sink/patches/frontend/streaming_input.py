"""Target: `AsyncLLM._add_streaming_input_request`, to hold every chunk to the first one's pin.

Reason: each chunk replaces the request's sampling parameters, and the pin travels in them.
Retired by: per-request arguments that last for a whole session.
"""

from collections.abc import Callable
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_sink.frontend.admission import Admission
from vllm_sink.frontend.sessions import closing_params, keep_first_pin
from vllm_sink.patches import wrap


def install() -> None:
    wrap(AsyncLLM, "_add_streaming_input_request", _freeze_pin)


async def _freeze_pin(
    original: Callable[..., Any], self: AsyncLLM, request_id: str, chunks: Any, params: Any, *args: Any
) -> Any:
    if isinstance(params, SamplingParams) and (admission := Admission.of(self.renderer)):
        chunks, params = keep_first_pin(admission, chunks, params), closing_params(params)
    return await original(self, request_id, chunks, params, *args)
