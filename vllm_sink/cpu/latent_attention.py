"""Latent attention (MLA) in plain PyTorch. Every query is absorbed, so the latents are keys and values."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl

from vllm_sink.cpu.attention import (
    SinkTorchPagedImpl,
    TorchPagedBackend,
    TorchPagedImpl,
    TorchPagedMetadataBuilder,
)
from vllm_sink.cpu.tiles import Batch


@dataclass
class LatentBatch:
    """What `MLAAttention` asks of a step in which every row counts as a decode."""

    decode: Batch
    num_decodes: int
    num_decode_tokens: int
    num_actual_tokens: int
    num_prefills: int = 0


class TorchLatentBuilder(TorchPagedMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        common, num_tokens = common_attn_metadata, common_attn_metadata.num_actual_tokens
        return LatentBatch(super().build(common_prefix_len, common), common.num_reqs, num_tokens, num_tokens)


class TorchLatentImpl(MLAAttentionImpl):
    def __init__(self, num_heads: int, head_size: int, scale: float, kv_lora_rank: int, **layer: Any) -> None:
        self._value_size = kv_lora_rank
        self._paged = SinkTorchPagedImpl(
            num_heads, head_size, scale, 1, None, layer["sliding_window"], "auto"
        )

    def pin(self, *arguments: Any) -> None:
        self._paged.pin(*arguments)

    def do_kv_cache_update(
        self,
        latents: torch.Tensor,
        rotary_keys: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *quantisation: Any,
    ) -> None:
        if kv_cache.numel():
            written = latents[:, None], rotary_keys
            TorchPagedImpl.do_kv_cache_update(self, None, *written, kv_cache[:, None], slot_mapping)

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, ...],
        kv_cache: torch.Tensor,
        metadata: LatentBatch,
        layer: torch.nn.Module,
    ) -> tuple[torch.Tensor, None]:
        query = torch.cat(q, dim=-1)
        output = query.new_empty(*query.shape[:2], self._value_size)
        return self._paged.forward(layer, query, None, None, kv_cache[:, None], metadata.decode, output), None


class TorchLatentBackend(MLACommonBackend):
    supported_dtypes = TorchPagedBackend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto"]

    get_name = staticmethod(TorchPagedBackend.get_name)
    get_impl_cls = staticmethod(lambda: TorchLatentImpl)
    get_builder_cls = staticmethod(lambda: TorchLatentBuilder)

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []
