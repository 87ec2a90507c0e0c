"""Shows one and the same input to each attention layer at many positions, and records what arrives."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import MoERunner

from vllm_sink.compat.patch import Patch
from vllm_sink.worker.layers import AttentionLayer
from vllm_sink.worker.overriding import overriding
from vllm_sink.worker.rope.spectrum import UnsupportedRope

NUM_POSITIONS = 16


def probe_positions(stream_limit: int) -> torch.Tensor:
    """Position 0, then geometric steps to the last one, so that fast and slow channels both turn."""
    steps = torch.linspace(0, 1, NUM_POSITIONS - 1, dtype=torch.float64)
    return torch.cat((torch.zeros(1), (stream_limit - 1) ** steps)).round().long()


class Probe:
    """Runs the model eagerly and without a KV cache, as vLLM's memory profiling does."""

    def __init__(self, model: nn.Module, vllm_config: VllmConfig, model_config: ModelConfig) -> None:
        self.model = model
        self.vllm_config = vllm_config
        self.model_config = model_config
        self.device = vllm_config.device_config.device
        self.seen: dict[str, list[list[torch.Tensor]]] = defaultdict(list)

    @torch.inference_mode()
    def run(self, positions: torch.Tensor) -> dict[str, list[torch.Tensor]]:
        """Each layer's query, and its key and value if it has its own, as `[positions, heads, channels]`."""
        num_layers = sum(isinstance(module, AttentionLayer) for module in self.model.modules())
        with self._instrumented():
            for choice in self._module_choices():
                for chunk in positions.split(self.vllm_config.scheduler_config.max_num_batched_tokens):
                    with set_forward_context(None, self.vllm_config, skip_compiled=True):
                        self.model(**self._inputs(chunk.to(self.device)), **choice)
                if len(self.seen) == num_layers:
                    break
        return {name: list(map(torch.cat, zip(*calls, strict=True))) for name, calls in self.seen.items()}

    def _module_choices(self) -> list[dict[str, int]]:
        """An MTP draft may have a module for each drafted token, and a call runs only one."""
        speculation = self.vllm_config.speculative_config
        if self.model_config is self.vllm_config.model_config or speculation.method != "mtp":
            return [{}]
        return [{}, *({"spec_step_idx": index} for index in range(1, speculation.num_mtp_modules()))]

    def _inputs(self, positions: torch.Tensor) -> dict[str, Any]:
        config, num_tokens = self.model_config, len(positions)
        parameters = inspect.signature(self.model.forward).parameters
        inputs = {"input_ids": torch.zeros_like(positions, dtype=torch.int32), "positions": positions}
        if config.uses_mrope:
            inputs["positions"] = positions.repeat(config.mrope_num_dims, 1)
        if "hidden_states" in parameters:  # EAGLE and MTP drafts
            shape = num_tokens, config.get_hidden_size()
            inputs["hidden_states"] = torch.zeros(shape, dtype=config.dtype, device=self.device)
        if config is self.vllm_config.model_config and not get_pp_group().is_first_rank:
            received = self.model.make_empty_intermediate_tensors(num_tokens, config.dtype, self.device)
            inputs |= {"input_ids": None, "intermediate_tensors": received}
        return inputs

    @contextmanager
    def _instrumented(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.model.modules():
                if stand_in := self._stand_in(module):
                    stack.enter_context(overriding(module, "forward", stand_in))
                elif any(isinstance(child, AttentionLayer) for child in module.children()):
                    stack.enter_context(module.register_forward_pre_hook(self._level_input, with_kwargs=True))
            yield

    def _stand_in(self, module: nn.Module) -> Any:
        """Adapters and experts need a scheduled batch, or other ranks, and know nothing of positions."""
        if isinstance(module, Attention):
            return partial(self._record, module)
        if isinstance(module, MLAAttention):
            return partial(self._record_latent, module)
        if isinstance(module, BaseLayerWithLoRA):
            return module.base_layer
        if isinstance(module, MoERunner):
            return lambda hidden_states, *args, **kwargs: torch.zeros_like(hidden_states)
        return None

    def _level_input(self, block: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        """Give every token the same hidden state, whatever rounding and earlier layers have made of it."""
        call = inspect.signature(block.forward).bind(*args, **kwargs)
        hidden_states = call.arguments.get("hidden_states")
        if isinstance(hidden_states, torch.Tensor):
            rows = hidden_states.flatten(end_dim=-2).float()
            is_embedding = not self.seen and not self.model_config.is_hybrid
            # Not the first row: an MTP draft blanks its embedding at position 0.
            if is_embedding and (rows[1:] - rows[-1]).norm() > 0.01 * rows.norm():
                raise UnsupportedRope("it adds absolute positions to its embeddings")
            row = torch.randn(rows.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu")
            call.arguments["hidden_states"] = torch.empty_like(hidden_states).copy_(row)
        return call.args, call.kwargs

    def _record(
        self,
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        output_shape: torch.Size | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        inputs = [query.reshape(-1, layer.num_heads, layer.head_size)]
        if key is not None and value is not None and layer.kv_sharing_target_layer_name is None:
            inputs += [x.reshape(len(inputs[0]), layer.num_kv_heads, -1) for x in (key, value)]
        self._keep(layer, inputs)
        shape = output_shape or (len(query), layer.num_heads * layer.head_size_v)
        return query.new_zeros(shape, dtype=output_dtype).view(-1, shape[-1])

    def _record_latent(
        self,
        layer: MLAAttention,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        self._keep(layer, [q, k_pe, kv_c_normed[:, None]])
        return q.new_zeros(options["output_shape"])

    def _keep(self, layer: AttentionLayer, inputs: list[torch.Tensor]) -> None:
        self.seen[layer.layer_name].append([x.to("cpu", torch.float32, copy=True) for x in inputs])


PATCH = Patch(
    reason="Only a trial run shows how a layer rotates. During it, stand-ins replace the forward of "
    "attention layers, adapters and experts.",
    retire_when="Each attention layer declares its rotation.",
    is_required=True,
    changes=(
        "vllm.model_executor.layers.attention.attention:Attention.forward",
        "vllm.model_executor.layers.attention.mla_attention:MLAAttention.forward",
    ),
)
