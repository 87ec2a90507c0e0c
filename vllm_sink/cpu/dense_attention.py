"""Softmax attention over keys that have been gathered, by whichever of PyTorch's kernels is fastest."""

import torch

# From so many queries on, oneDNN's bfloat16 products outrun the fused kernel, which multiplies on MKL.
MIN_PRODUCT_QUERIES = 32
# But the fused kernel needs no memory for the scores.
MAX_PRODUCT_SCORES = 2**23


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    cap: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and each query's float32 log-sum-exp, for `[sequences, heads, tokens, head_size]`."""
    if cap:
        return _capped_attention(query, key, value, mask, scale, cap)
    if (
        query.dtype == torch.bfloat16
        and query.shape[2] >= MIN_PRODUCT_QUERIES
        and query.shape[:-1].numel() * key.shape[2] <= MAX_PRODUCT_SCORES
    ):
        return _bfloat16_attention(query, key, value, mask, scale)
    return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)


def _bfloat16_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """A product's results are rounded to bfloat16, which is too coarse for a large score.

    So the first product only finds each query's top score. The second subtracts it before rounding, and the
    scores that matter come out near zero, where bfloat16 is fine.
    """
    keys, values = key.flatten(0, 1).contiguous().mT, value.flatten(0, 1).contiguous()
    queries = query.reshape(len(keys), -1, query.shape[-1])
    hidden = query.new_zeros(()) if mask is None else mask.to(query.dtype)
    scores = query.new_empty(*query.shape[:-1], key.shape[2])
    by_kv_head = scores.view(*queries.shape[:-1], -1)
    scores.copy_(hidden)
    by_kv_head.baddbmm_(queries, keys, alpha=scale)
    top = scores.amax(-1, keepdim=True)
    torch.sub(hidden.expand_as(scores), top, out=scores)
    weights = by_kv_head.baddbmm_(queries, keys, alpha=scale).softmax(-1)
    top_weight = weights.amax(-1).view(query.shape[:-1])
    log_sum = top[..., 0].float() + scores.amax(-1) - top_weight.float().log()
    return torch.bmm(weights, values).view(query.shape), log_sum


def _capped_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    cap: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's fused kernel cannot cap scores."""
    grouped = (*key.shape[:2], -1)
    scores = (query.float() * (scale / cap)).reshape(*grouped, query.shape[-1]) @ key.float().mT
    scores = scores.tanh_().mul_(cap).view(*query.shape[:-1], -1)
    if mask is not None:
        scores += mask
    output = scores.softmax(-1).view(*grouped, key.shape[2]) @ value.float()
    return output.view(query.shape), scores.logsumexp(-1)
