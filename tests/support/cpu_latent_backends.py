"""Runs vLLM's GPU backends for latent attention in CPU mode. Only their CUDA calls are substituted."""

import torch

from support.cpu_flash_attention import flash_attn_varlen_func as paged_attention


def ragged_attention(*, q, k, v, out, cu_seqlens_k, fa_version, **options):
    """Keys that lie one after another are a cache whose blocks hold one token."""
    assert fa_version > 2 or v.shape == k.shape
    table = (cu_seqlens_k[:-1, None] + torch.arange(options["max_seqlen_k"])).long()
    out = q.new_empty(*q.shape[:2], v.shape[-1]) if out is None else out
    cache = {"k": k[:, None], "v": v[:, None], "block_table": table, "seqused_k": cu_seqlens_k.diff()}
    return paged_attention(q=q, out=out, softcap=0, s_aux=None, **cache, **options)


def absorbed_attention(*, q, k, v, q_v, **options):
    query, keys = torch.cat((q_v, q), dim=-1), torch.cat((v, k), dim=-1)
    plain = {"window_size": (-1, -1), "softcap": 0, "s_aux": None}
    return paged_attention(q=query, k=keys, v=v, out=q_v.new_empty(q_v.shape), **plain, **options)


def use_latent_backend(name, flash_version, workspace_tokens):
    """For `Engine(setup=...)`. Triton's kernel is interpreted. vLLM's own workspace has 65,536 tokens."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl, MLACommonMetadataBuilder
    from vllm.v1.attention.backends import fa_utils, flash_attn
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    from vllm_sink.cpu.latent_attention import TorchLatentImpl
    from vllm_sink.cpu.platform import TorchCpuPlatform

    TorchCpuPlatform.get_attn_backend_cls = lambda *args, **kwargs: AttentionBackendEnum[name].get_path()
    TorchCpuPlatform.num_compute_units = lambda *args: 4
    MLACommonImpl.do_kv_cache_update = TorchLatentImpl.do_kv_cache_update
    MLACommonMetadataBuilder.determine_chunked_prefill_workspace_size = lambda *args: workspace_tokens
    flash_attn.flash_attn_varlen_func = ragged_attention
    flash_attn.get_flash_attn_version = lambda **kwargs: flash_version
    # The module of FlashAttention MLA has yet to import these.
    fa_utils.get_scheduler_metadata = None
    fa_utils.flash_attn_varlen_func = absorbed_attention
    fa_utils.flash_attn_supports_mla = lambda: True
