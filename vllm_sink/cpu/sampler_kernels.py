"""Faster forms of the sampler's vocabulary-wide kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.triton_utils import triton
from vllm.triton_utils.dispatcher import register_kernels
from vllm.v1.worker.gpu.sample import gumbel

from vllm_sink.compat.patch import Patch
from vllm_sink.cpu.numpy_triton import NumpyKernel

_WORKER = "vllm.v1.worker.gpu"
# Logits are worked on in pieces of about this size, which stay in the CPU's cache.
PIECE_ELEMENTS = 2**18


class _WholeRowGumbel:
    """Launches vLLM's own kernel as one program a token, so seeded samples stay what they are on a GPU."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = NumpyKernel(kernel)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A kernel is launched with a grid.")

    def __getitem__(self, grid: tuple[int, int]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, int], *args: Any, **kwargs: Any) -> None:
        named = {**dict(zip(self._kernel.arg_names, args, strict=False)), **kwargs}
        best_ids, best_values = named["local_argmax_ptr"], named["local_max_ptr"]
        best_ids.zero_()
        best_values.fill_(-torch.inf)
        if named["logits_cache_ptr"] is None and not named["HAS_BIAS"]:
            logits = named["logits_ptr"][:, : named["vocab_size"]].float()
            if not named["temp_ptr"][named["expanded_idx_mapping_ptr"].long()].any():
                best_ids[:, 0] = torch.from_numpy(logits.numpy().argmax(-1))
                best_values[:, :1] = logits.gather(1, best_ids[:, :1])
                return
            named |= {"logits_ptr": logits, "logits_stride": logits.stride(0)}
        num_tokens, num_blocks = grid
        named["BLOCK_SIZE"] = triton.next_power_of_2(named["BLOCK_SIZE"] * num_blocks)
        self._kernel[num_tokens, 1](**named)


def _in_pieces(logits: torch.Tensor, *by_row: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    num_rows = max(1, PIECE_ELEMENTS // logits.shape[1])
    return zip(*(tensor.split(num_rows) for tensor in (logits, *by_row)), strict=True)


def logprobs_of(
    out: torch.Tensor, logits: torch.Tensor, stride: int, token_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> None:
    for piece, piece_ids, piece_out in _in_pieces(logits, token_ids, out):
        piece_out.copy_(piece.float().log_softmax(-1).gather(1, piece_ids))


def ranks_of(
    out: torch.Tensor, logits: torch.Tensor, stride: int, token_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> None:
    for piece, piece_ids, piece_out in _in_pieces(logits, token_ids.view(-1, 1).long(), out):
        # Counted in float32, which is exact up to 2^24 and which PyTorch sums much faster than integers.
        piece_out.copy_(piece.to(torch.float32, copy=True).ge_(piece.gather(1, piece_ids)).sum(-1))


def _set_up() -> None:
    register_kernels(
        {
            f"{_WORKER}.sample.gumbel._gumbel_sample_kernel": _WholeRowGumbel(gumbel._gumbel_sample_kernel),
            f"{_WORKER}.sample.logprob._topk_log_softmax_kernel": logprobs_of,
            f"{_WORKER}.sample.logprob._ranks_kernel": ranks_of,
        }
    )


PATCH = Patch(
    reason="They take 0.2 s a token in Triton's interpreter.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=False,
    changes=(
        f"{_WORKER}.sample.gumbel:_gumbel_sample_kernel",
        f"{_WORKER}.sample.logprob:_topk_log_softmax_kernel",
        f"{_WORKER}.sample.logprob:_ranks_kernel",
    ),
    set_up=_set_up,
)
