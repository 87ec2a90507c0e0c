"""Runs vLLM's FlashAttention backend in CPU mode. Only its CUDA code is substituted."""

import torch

TILE = 128


def flash_attn_varlen_func(
    *,
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    seqused_k,
    block_table,
    softmax_scale,
    softcap,
    s_aux,
    window_size=(-1, -1),
    mask_mod=None,
    **options,
):
    """Like the CUDA kernels, loads whole tiles, so that a NaN just below the window spreads."""
    assert options["causal"] == (mask_mod is None)
    lse = torch.zeros(q.shape[1], len(q))
    starts = cu_seqlens_q.tolist()
    for row, (start, end, length) in enumerate(zip(starts, starts[1:], seqused_k.tolist(), strict=False)):
        reach = length if mask_mod or window_size[0] < 0 else window_size[0]
        positions = torch.arange(length - (end - start), length)
        loaded = torch.arange(max(0, length - (end - start) - reach) // TILE * TILE, length)
        slots = block_table[row, loaded // k.shape[1]], loaded % k.shape[1]
        keys, values = (x[slots].float().repeat_interleave(q.shape[1] // k.shape[2], dim=1) for x in (k, v))
        if k.element_size() == 1:
            keys, values = keys * options["k_descale"][row, 0], values * options["v_descale"][row, 0]
        scores = torch.einsum("qhd,khd->hqk", q[start:end].float(), keys) * softmax_scale
        if softcap:
            scores = softcap * (scores / softcap).tanh()
        distances = positions[:, None] - loaded
        if mask_mod:
            is_seen = mask_mod(distances, loaded, options["aux_tensors"][0][start:end])
        else:
            is_seen = (distances >= 0) & (distances <= reach)
        scores.masked_fill_(~is_seen, -torch.inf)
        total = scores.logsumexp(-1)
        lse[:, start:end] = total if s_aux is None else total.logaddexp(s_aux[:, None].float())
        out[start:end] = torch.einsum("hqk,khd->qhd", (scores - lse[:, start:end, None]).exp(), values)
    return (out, lse) if options.get("return_softmax_lse") else out


def make_image_mask(sliding_window, sliding_window_left):
    """What vLLM's mask function for FlashAttention 4 computes. `spans` has each query's image, if any."""

    def is_seen(distances, keys, spans):
        is_recent = distances < (sliding_window_left or torch.inf)
        is_same_image = (keys >= spans[:, :1]) & (keys <= spans[:, 1:])
        return (distances >= 0) & is_recent | is_same_image & (is_recent if sliding_window else True)

    return is_seen


def reshape_and_cache_flash(key, value, key_cache, value_cache, slot_mapping, dtype, key_scale, value_scale):
    (rows,) = (slot_mapping >= 0).nonzero(as_tuple=True)
    slots = slot_mapping[rows] // key_cache.shape[1], slot_mapping[rows] % key_cache.shape[1]
    for heads, cache, scale in ((key, key_cache, key_scale), (value, value_cache, value_scale)):
        cache[slots] = (
            (heads[rows] / scale).to(torch.float8_e4m3fn).view(cache.dtype) if dtype == "fp8" else heads[rows]
        )


def use_flash_attention(version=2):
    """For `Engine(setup=...)`."""
    from vllm.v1.attention.backends import flash_attn

    from vllm_sink.cpu.platform import TorchCpuPlatform

    backend = f"{flash_attn.__name__}.FlashAttentionBackend"
    TorchCpuPlatform.get_attn_backend_cls = lambda *args, **kwargs: backend
    flash_attn.flash_attn_varlen_func = flash_attn_varlen_func
    flash_attn.reshape_and_cache_flash = reshape_and_cache_flash
    flash_attn._make_mm_prefix_mask_mod = make_image_mask
    # What the substitute can do, where vLLM would ask the GPU.
    flash_attn.get_flash_attn_version = lambda **kwargs: version
    flash_attn.flash_attn_supports_sinks = lambda: True
    flash_attn.flash_attn_supports_kv_cache_dtype = lambda *args, **kwargs: True
    flash_attn.flash_attn_supports_quant_query_input = lambda: False
