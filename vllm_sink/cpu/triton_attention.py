"""Lets vLLM's Triton attention backend run interpreted, with its KV cache written by PyTorch.

The stock write asks CUDA for the GPU's generation, and the interpreter rounds wrongly to fp8.
"""

from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

from vllm_sink.cpu.attention import TorchPagedImpl


def install() -> None:
    TritonAttentionImpl.do_kv_cache_update = TorchPagedImpl.do_kv_cache_update
