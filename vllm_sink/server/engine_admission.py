"""Admission at the one door to the engine, which online and offline requests both pass."""

from typing import Any

from vllm.renderers.inputs.preprocess import parse_model_prompt
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from vllm_sink.compat.patch import Original, Patch
from vllm_sink.server.admission import Admission
from vllm_sink.server.prompt_notes import Prompt


def _admit(
    original: Original,
    self: InputProcessor,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if isinstance(params, SamplingParams) and (admission := Admission.of(self.renderer)):
        if not (isinstance(prompt, dict) and "type" in prompt):
            prompt = _render(self, prompt, params, kwargs.get("tokenization_kwargs") or {})
        params = admission.engine_params(prompt, params)
    return original(self, request_id, prompt, params, *args, **kwargs)


def _render(
    processor: InputProcessor, raw_prompt: Any, params: SamplingParams, tokenization: dict[str, Any]
) -> Prompt:
    """What the original would do with a raw prompt, but too late for admission to see the tokens."""
    if processor.lora_config is not None:
        processor.lora_config.validate_prompt_logprobs(params)
    tok_params = processor.renderer.default_cmpl_tok_params.with_kwargs(**tokenization)
    return processor.renderer.render_cmpl(
        [parse_model_prompt(processor.model_config, raw_prompt)], tok_params
    )[0]


PATCH = Patch(
    reason="A request's pin must be found, checked and written into its sampling parameters, and its length "
    "kept finite. A logits processor's validate_params sees neither the prompt nor the config.",
    retire_when="A plugin hook may rewrite or refuse a request.",
    is_required=True,
    wraps={"vllm.v1.engine.input_processor:InputProcessor.process_inputs": _admit},
)
