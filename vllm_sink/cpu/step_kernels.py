"""Takes the small kernels that the model runner launches in every step out of Triton's interpreter."""

import pkgutil

from vllm.triton_utils.dispatcher import register_kernels

from vllm_sink.compat.patch import Patch
from vllm_sink.cpu.numpy_triton import NumpyKernel

_WORKER = "vllm.v1.worker.gpu"
VLLM_KERNELS = (
    f"{_WORKER}.block_table:_compute_slot_mappings_kernel",
    f"{_WORKER}.block_table:_gather_block_tables_kernel",
    f"{_WORKER}.input_batch:_combine_sampled_and_draft_tokens_kernel",
    f"{_WORKER}.input_batch:_expand_idx_mapping_kernel",
    f"{_WORKER}.input_batch:_get_num_sampled_and_rejected_kernel",
    f"{_WORKER}.input_batch:_post_update_kernel",
    f"{_WORKER}.input_batch:_prepare_pos_seq_lens_kernel",
    f"{_WORKER}.input_batch:_prepare_prefill_inputs_kernel",
    f"{_WORKER}.sample.gumbel:_gumbel_combine_kernel",
    f"{_WORKER}.sample.gumbel:_temperature_kernel",
    f"{_WORKER}.sample.min_p:_min_p_kernel",
    f"{_WORKER}.sample.penalties:_penalties_kernel",
    f"{_WORKER}.sample.prompt_logprob:_prompt_logprobs_token_ids_kernel",
    f"{_WORKER}.structured_outputs:_apply_grammar_bitmask_kernel",
)
KERNELS = (
    *VLLM_KERNELS,
    "vllm_sink.kernels.block_tables:gather_live_columns_kernel",
    "vllm_sink.kernels.media_positions:place_tokens_kernel",
)


def _set_up() -> None:
    register_kernels({name.replace(":", "."): NumpyKernel(pkgutil.resolve_name(name)) for name in KERNELS})


PATCH = Patch(
    reason="Interpreted, they take 4 ms a step for each request.",
    retire_when="The official wheel has vLLM's CPU kernels.",
    is_required=False,
    changes=VLLM_KERNELS,
    set_up=_set_up,
)
