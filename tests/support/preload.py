"""Imported once by the fork server, so that each engine or server starts without importing vLLM again."""

import gc
import importlib

from vllm.model_executor.models import registry
from vllm.platforms import current_platform

MODULES = [
    "vllm_sink.cpu.worker",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.llm",
    "vllm.model_executor.layers.fusion.fused_act_quant",
    "vllm.model_executor.models.transformers.causal",
    "vllm.v1.engine.core",
]
for module in MODULES:
    importlib.import_module(module)
current_platform.register_triton_kernel_overrides()
# vLLM inspects each new architecture in a fresh interpreter, only to keep CUDA uninitialised.
registry._run_in_subprocess = lambda function: function()

# vLLM collects garbage several times while it starts; these objects need no looking at.
gc.freeze()
