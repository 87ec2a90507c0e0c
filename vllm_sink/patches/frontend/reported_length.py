"""Target: the responses of `/v1/models` and `/tokenize`, to report the cache as `max_model_len`.

Reason: inside vLLM `max_model_len` is the stream limit, and agents read it as how much the model remembers.
Retired by: a limit on a request's length apart from the model's context.
"""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization

from vllm_sink.frontend.admission import Admission
from vllm_sink.patches import wrap
from vllm_sink.policy import SinkPolicy


def install() -> None:
    wrap(OpenAIServingModels, "show_available_models", _models)
    wrap(ServingTokenization, "create_tokenize", _tokenize)


async def _models(original: Callable[..., Any], self: OpenAIServingModels) -> Any:
    models = await original(self)
    if admission := Admission.of(self.renderer):
        for card in models.data:
            card.max_model_len = admission.policy.cache
            card.kv_stream_limit = admission.policy.stream_limit
            card.kv_window = admission.policy.window
            card.kv_max_sink_tokens = admission.ceiling
    return models


async def _tokenize(
    original: Callable[..., Any], self: ServingTokenization, *args: Any, **kwargs: Any
) -> Any:
    response = await original(self, *args, **kwargs)
    if hasattr(response, "max_model_len") and (policy := SinkPolicy.of(self.online_renderer.renderer.config)):
        response.max_model_len = policy.cache
    return response
