"""The size of a model's weights, without downloading them."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from vllm.config import ModelConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_sink.tools.errors import UserError


def total_bytes(model: ModelConfig) -> int:
    is_stored_quantized = getattr(model.hf_config, "quantization_config", None)
    if model.quantization and not is_stored_quantized:
        num_bytes = 0
    else:
        num_bytes = _stored_bytes(model) if is_stored_quantized else _counted_bytes(model)
    if not num_bytes:
        raise UserError(f"The config of {model.model} does not tell the size of its weights. Add --weights.")
    return num_bytes


def _counted_bytes(model: ModelConfig) -> int:
    """From a copy of the model that has shapes and no data."""
    auto_class = AutoModelForImageTextToText if model.is_multimodal_model else AutoModelForCausalLM
    try:
        with torch.device("meta"):
            empty = auto_class.from_config(model.hf_config, trust_remote_code=model.trust_remote_code)
    except ValueError:
        return _stored_bytes(model)
    return empty.num_parameters() * model.dtype.itemsize


def _stored_bytes(model: ModelConfig) -> int:
    """From the headers of the checkpoint's files."""
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision).values()
    return sum(stop - start for start, stop in (tensor["data_offsets"] for tensor in tensors))
