"""Lets vLLM's Triton attention backend run interpreted, with its KV cache written by PyTorch."""

from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.attention.backends.triton_attn_diffkv import TritonAttentionDiffKVImpl

from vllm_sink.compat.patch import Patch
from vllm_sink.cpu.attention import TorchPagedImpl


def _set_up() -> None:
    for impl in (TritonAttentionImpl, TritonAttentionDiffKVImpl):
        impl.do_kv_cache_update = TorchPagedImpl.do_kv_cache_update


PATCH = Patch(
    reason="The stock write asks CUDA for the GPU's generation, and the interpreter rounds wrongly to fp8.",
    retire_when="The stock write runs interpreted.",
    is_required=True,
    changes=(
        "vllm.v1.attention.backends.triton_attn:TritonAttentionImpl.do_kv_cache_update",
        "vllm.v1.attention.backends.triton_attn_diffkv:TritonAttentionDiffKVImpl.do_kv_cache_update",
    ),
    set_up=_set_up,
)
