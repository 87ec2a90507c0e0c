"""Compiles the kernels of latent attention at start-up, by showing each layer a step in the null block."""

import numpy as np
import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from vllm_sink.worker.attention.latent import LatentBuilder
from vllm_sink.worker.warm_up import ladder


@torch.inference_mode()
def warm_up_latent_layers(runner: GPUModelRunner) -> None:
    layers = runner.vllm_config.compilation_config.static_forward_context
    for group in (group for groups in runner.attn_groups for group in groups):
        if isinstance(builder := group.get_metadata_builder(), LatentBuilder):
            first, *_ = group_layers = [layers[name] for name in group.layer_names]
            # Each layer needs one absorbed query and one expanded. The stock kernels are shared.
            of_each = {1, min(builder.max_absorbed_query_len + 1, runner.max_num_tokens)}
            of_first = ladder(runner.max_num_tokens) if first.impl.prefill.flash_version == 4 else ()
            for query_len in sorted(of_each.union(of_first)):
                if (seq_len := min(builder.window + query_len, runner.max_model_len)) >= query_len:
                    metadata = group.build_metadata(_lone_request(runner, group, query_len, seq_len))
                    for layer in group_layers if query_len in of_each else [first]:
                        _attend(layer, metadata, query_len)


def _lone_request(
    runner: GPUModelRunner, group: AttentionGroup, query_len: int, seq_len: int
) -> CommonAttentionMetadata:
    starts, seq_lens = (torch.from_numpy(np.int32(values)) for values in ([0, query_len], [seq_len]))
    table = runner.block_tables.get_dummy_block_tables(1)[group.kv_cache_group_id]
    return CommonAttentionMetadata(
        query_start_loc=starts.to(runner.device),
        query_start_loc_cpu=starts,
        seq_lens=seq_lens.to(runner.device),
        seq_lens_cpu_upper_bound=seq_lens,
        num_reqs=1,
        num_actual_tokens=query_len,
        max_query_len=query_len,
        max_seq_len=seq_len,
        block_table_tensor=table,
        slot_mapping=runner.block_tables.get_dummy_slot_mappings(query_len)[group.kv_cache_group_id],
    )


def _attend(layer: MLAAttention, metadata: object, num_tokens: int) -> None:
    query, latents, rotary_keys, output = (
        layer.kv_cache.new_zeros(num_tokens, *shape)
        for shape in (
            (layer.num_heads, layer.qk_head_dim),
            (layer.kv_lora_rank,),
            (1, layer.qk_rope_head_dim),
            (layer.num_heads * layer.v_head_dim,),
        )
    )
    layer.forward_impl(query, latents, rotary_keys, layer.kv_cache, metadata, output)
