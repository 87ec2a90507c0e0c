"""Compiles every form of the attention kernels at start-up, so that no request waits for a compiler.

FlashAttention 4 and Triton compile a kernel when a batch first needs it, which takes seconds. vLLM's own
warm-up knows nothing of the forms that the policy asks for. Rather than predict them, this shows each kind of
layer batches of every shape, through the code that serves real ones.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from vllm_sink.compat.patch import Patch
from vllm_sink.worker.attention.narrowing import NarrowingBuilder
from vllm_sink.worker.overriding import overriding

logger = init_logger("vllm.sink")


class Shape(NamedTuple):
    """All that the host knows of a batch when it chooses a kernel."""

    num_requests: int
    num_tokens: int
    max_query_len: int
    max_seq_len: int


class AttentionWarmUp:
    """Make it before the CUDA graphs are captured, since a replay calls no layer. Run it after them."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner, config = runner, runner.vllm_config
        self._max_requests = min(runner.max_num_reqs, runner.max_num_tokens)
        self._max_tokens = runner.max_num_tokens
        self._decode_len = max_decode_query_len(config)
        self._layers = config.compilation_config.static_forward_context
        self._groups = {name: group for group in _windowed_groups(runner) for name in group.layer_names}
        self._arguments: dict[str, dict[str, torch.Tensor]] = {}
        with ExitStack() as stack:
            for name in self._groups:
                impl = self._layers[name].impl
                stack.enter_context(overriding(impl, "forward", functools.partial(self._watch, impl.forward)))
            runner._dummy_run(self._max_requests, skip_eplb=True)

    def _watch(
        self, forward: Callable, layer: Attention, query: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Kernels are compiled for the types and strides of their tensors, which only the model knows."""
        self._arguments[layer.layer_name] = {
            name: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            for name, tensor in {"query": query, **kwargs}.items()
            if tensor is not None
        }
        return forward(layer, query, *args, **kwargs)

    @torch.inference_mode()
    def run(self) -> None:
        warm_kinds = set()
        for name, arguments in self._arguments.items():
            layer, group = self._layers[name], self._groups[name]
            # Layers of one kind share the stock kernels. Each still needs one call, for the sink kernels.
            shapes = [Shape(1, 1, 1, self._runner.max_model_len)]
            # Gemma 4's local layers differ from its assistant's only in this, a constant of Triton's kernel.
            mask = layer.sliding_window, layer.mm_prefix_clamp_sliding_window
            kind = type(layer.impl), layer.num_heads, mask, group.kv_cache_spec
            if _compiles_on_demand(layer) and kind not in warm_kinds:
                logger.info_once("KV policy sink compiles its attention kernels for every shape of batch.")
                warm_kinds.add(kind)
                shapes += self._shapes(layer.sliding_window)
            self._attend(layer, group, arguments, shapes)
        torch.accelerator.empty_cache()

    def _shapes(self, window: int) -> Iterator[Shape]:
        stream_limit = self._runner.max_model_len
        query_lens = {*ladder(min(self._max_tokens, stream_limit)), *range(1, self._decode_len + 1)}
        for requests, query_len in itertools.product(ladder(self._max_requests), query_lens):
            # One long query among decodes, and every query as long as there is room for.
            fewest, most = query_len + requests - 1, min(query_len * requests, self._max_tokens)
            if fewest > most:
                continue
            seq_lens = {max(length, query_len) for length in (1, window // 4, window, stream_limit)}
            for tokens, seq_len in itertools.product({fewest, most}, seq_lens):
                yield Shape(requests, tokens, query_len, seq_len)

    def _attend(
        self, layer: Attention, group: AttentionGroup, arguments: dict[str, torch.Tensor], shapes: list[Shape]
    ) -> None:
        """On the device each request has one token, in the null block, and the other rows are padding."""
        tables, device = self._runner.block_tables, self._runner.device
        block_table = tables.get_dummy_block_tables(self._max_requests)[group.kv_cache_group_id]
        slots = tables.get_dummy_slot_mappings(self._max_tokens)[group.kv_cache_group_id]
        starts_on_host = torch.arange(self._max_requests + 1, dtype=torch.int32, device="cpu")
        starts = starts_on_host.to(device)
        lengths = torch.ones(self._max_requests, dtype=torch.int32, device=device)
        num_rows = max(shape.num_tokens for shape in shapes)
        tensors = {name: _zeros_like(tensor, num_rows, device) for name, tensor in arguments.items()}
        query = tensors.pop("query")
        for requests, tokens, max_query_len, max_seq_len in shapes:
            batch = CommonAttentionMetadata(
                query_start_loc=starts[: requests + 1],
                query_start_loc_cpu=starts_on_host[: requests + 1],
                seq_lens=lengths[:requests],
                num_reqs=requests,
                num_actual_tokens=tokens,
                max_query_len=max_query_len,
                max_seq_len=max_seq_len,
                block_table_tensor=block_table[:requests],
                slot_mapping=slots[:tokens],
            )
            layer.impl.forward(
                layer, query, None, None, layer.kv_cache, group.build_metadata(batch), **tensors
            )


def _windowed_groups(runner: GPUModelRunner) -> Iterator[AttentionGroup]:
    for groups in (*runner.attn_groups, *getattr(runner.speculator, "attn_groups", ())):
        for group in groups:
            builder = group.get_metadata_builder() if group.metadata_builders else None
            if isinstance(builder, NarrowingBuilder) and not group.backend.is_mla():
                yield group


def _compiles_on_demand(layer: Attention) -> bool:
    return isinstance(layer.impl, TritonAttentionImpl) or layer.impl.vllm_flash_attn_version == 4


def ladder(most: int) -> list[int]:
    """Kernels change at powers of two. Triton also tells multiples of 16 from other numbers."""
    powers = [2**exponent for exponent in range(most.bit_length())]
    return sorted({min(n, most) for power in powers for n in (power, power + 1)} | {most})


def _zeros_like(model: torch.Tensor, num_rows: int, device: torch.device) -> torch.Tensor:
    storage = torch.zeros(num_rows * model.stride(0), dtype=model.dtype, device=device)
    return storage.as_strided((num_rows, *model.shape[1:]), model.stride())


RELIES_ON = (
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner._dummy_run",
    "vllm.v1.worker.gpu.block_table:BlockTables.get_dummy_block_tables",
    "vllm.v1.worker.utils:AttentionGroup.build_metadata",
)
PATCH = Patch(
    reason="Only a call from the model shows the types and strides of a layer's tensors.",
    retire_when="vLLM's warm-up covers every attention kernel that a backend's subclass may launch.",
    is_required=True,
    changes=("vllm.model_executor.layers.attention.attention:unified_attention_with_output",),
)
