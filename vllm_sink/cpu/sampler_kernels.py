"""Faster forms of the sampler's vocabulary-wide kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.triton_utils import triton
from vllm.triton_utils.dispatcher import override_kernel_heuristics, register_kernels
from vllm.v1.worker.gpu.sample import gumbel

from vllm_sink.compat.patch import Patch

_WORKER = "vllm.v1.worker.gpu"
# The interpreter's cost is per program and operation, hardly per element.
_WIDE_BLOCK = 2**15


class _WholeRowGumbel:
    """Launches vLLM's own kernel as one program a token, so seeded samples stay what they are on a GPU."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("A kernel is launched with a grid.")

    def __getitem__(self, grid: tuple[int, int]) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, int], *args: Any, **kwargs: Any) -> None:
        named = {**dict(zip(self._kernel.arg_names, args, strict=False)), **kwargs}
        best_ids, best_values = named["local_argmax_ptr"], named["local_max_ptr"]
        best_ids.zero_()
        best_values.fill_(-torch.inf)
        is_greedy = not named["temp_ptr"][named["expanded_idx_mapping_ptr"].long()].any()
        if is_greedy and named["logits_cache_ptr"] is None and not named["HAS_BIAS"]:
            best_values[:, 0], best_ids[:, 0] = named["logits_ptr"][:, : named["vocab_size"]].max(-1)
            return
        num_tokens, num_blocks = grid
        kwargs["BLOCK_SIZE"] = triton.next_power_of_2(kwargs["BLOCK_SIZE"] * num_blocks)
        self._kernel[num_tokens, 1](*args, **kwargs)


def _logprobs_of(
    out: torch.Tensor, logits: torch.Tensor, stride: int, token_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> None:
    out.copy_(logits.float().log_softmax(-1).gather(1, token_ids))


def _ranks_of(
    out: torch.Tensor, logits: torch.Tensor, stride: int, token_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> None:
    out.copy_((logits >= logits.gather(1, token_ids.view(-1, 1).long())).sum(-1))


def _set_up() -> None:
    register_kernels(
        {
            f"{_WORKER}.sample.gumbel._gumbel_sample_kernel": _WholeRowGumbel(gumbel._gumbel_sample_kernel),
            f"{_WORKER}.sample.logprob._topk_log_softmax_kernel": _logprobs_of,
            f"{_WORKER}.sample.logprob._ranks_kernel": _ranks_of,
        }
    )
    override_kernel_heuristics(
        {
            f"{_WORKER}.sample.penalties._penalties_kernel": {"BLOCK_SIZE": _WIDE_BLOCK},
            f"{_WORKER}.structured_outputs._apply_grammar_bitmask_kernel": {"BLOCK_SIZE": _WIDE_BLOCK},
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
        f"{_WORKER}.sample.penalties:_penalties_kernel",
        f"{_WORKER}.structured_outputs:_apply_grammar_bitmask_kernel",
    ),
    set_up=_set_up,
)
