"""Reports the cache as `max_model_len` in the responses of `/v1/models` and `/tokenize`."""

from typing import Any

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.policy import SinkPolicy
from vllm_sink.server.admission import Admission


async def _models(original: Original, self: OpenAIServingModels) -> Any:
    models = await original(self)
    if admission := Admission.of(self.renderer):
        for card in models.data:
            card.max_model_len = admission.policy.cache
            card.kv_stream_limit = admission.policy.stream_limit
            card.kv_window = admission.policy.window
            card.kv_max_sink_tokens = admission.ceiling
    return models


async def _tokenize(original: Original, self: ServingTokenization, *args: Any, **kwargs: Any) -> Any:
    response = await original(self, *args, **kwargs)
    if hasattr(response, "max_model_len") and (policy := SinkPolicy.of(self.online_renderer.renderer.config)):
        response.max_model_len = policy.cache
    return response


PATCH = Patch(
    reason="Inside vLLM max_model_len is the stream limit, and agents read it as how much the model "
    "remembers.",
    retire_when="vLLM separates a request's length from the model's context.",
    is_required=True,
    wraps={
        "vllm.entrypoints.openai.models.serving:OpenAIServingModels.show_available_models": _models,
        "vllm.entrypoints.serve.tokenize.serving:ServingTokenization.create_tokenize": _tokenize,
    },
)
