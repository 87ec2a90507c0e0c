"""Replaces the few parts of vLLM that cannot work where no kernel computes. Attention is not among them."""

import math
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed.device_communicators import cuda_wrapper
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.models import registry
from vllm.model_executor.warmup import qwen_triton_warmup
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops import index as chunk_indexing
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from null_device import device
from null_device.library import NAME
from null_device.wrapping import wrap

SAMPLED_TOKEN = 7
LARGE_TABLE_ENTRIES = 2**24


def install():
    # NCCL has a CUDA runtime built in, which the null device cannot replace. One GPU needs no NCCL.
    type(current_platform).dist_backend = "gloo"
    # vLLM would open NVIDIA's runtime by its path.
    cuda_wrapper.find_loaded_library = lambda _: NAME
    # vLLM would start a fresh interpreter to inspect the model's class.
    registry._run_in_subprocess = lambda function: function()
    # Two steps of Qwen3.5's warm-up read back lengths that a kernel should have computed.
    wrap(QwenGatedDeltaNetAttention, "_warmup_prefill_kernels", _count_one_chunk)
    qwen_triton_warmup._warm_causal_conv1d_fwd_kernel = lambda *_: None
    wrap(GPUModelRunner, "sample", _sample_one_token)
    wrap(GPUModelRunner, "_get_num_drafted_and_verified", _count_no_drafts)
    wrap(buffer_utils.UvaBuffer, "__init__", _leave_large_tables_untouched)


def _count_one_chunk(warm_up, *args):
    """This warm-up's only sequence is one chunk long."""
    arithmetic = SimpleNamespace(cdiv=lambda lengths, _: lengths.new_tensor([1]))
    with mock.patch.object(chunk_indexing, "triton", arithmetic):
        warm_up(*args)


def _sample_one_token(sample, runner, hidden_states, batch, *args):
    """Each request that has finished its prompt gets one token, so all drafts count as rejected."""
    output, num_sampled, num_rejected = sample(runner, hidden_states, batch, *args)
    lengths = batch.seq_lens_cpu_upper_bound[: batch.num_reqs].numpy()
    device.store(output.sampled_token_ids, SAMPLED_TOKEN)
    device.store(num_sampled, lengths >= runner.req_states.prefill_len.np[batch.idx_mapping_np])
    return output, num_sampled, num_rejected


def _count_no_drafts(count, *args):
    counts = count(*args)
    for tensor in counts:
        if tensor is not None:
            device.store(tensor, 0)
    return counts


def _leave_large_tables_untouched(initialise, buffer, size, dtype):
    """Fresh pages hold zeros already, and writing more would take gigabytes of real memory."""
    is_large = isinstance(size, tuple) and math.prod(size) >= LARGE_TABLE_ENTRIES
    with mock.patch.object(torch, "zeros", torch.empty if is_large else torch.zeros):
        initialise(buffer, size, dtype)
