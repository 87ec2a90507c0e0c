"""Lets PyTorch stand in for FlashAttention where values are narrower than keys."""

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from vllm_sink.compat.patch import Patch
from vllm_sink.cpu.attention import TorchPagedBackend


class TorchDiffKVBackend(TorchPagedBackend):
    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= head_size

    @classmethod
    def is_supported_on_current_device(cls, head_size: int, head_size_v: int, has_sinks: bool) -> bool:
        return cls.supports_head_size_v(head_size, head_size_v)

    @classmethod
    def set_head_size_v(cls, head_size_v: int) -> None:
        """The cache's shape tells it."""


def _set_up() -> None:
    register_backend(AttentionBackendEnum.FLASH_ATTN_DIFFKV, f"{__name__}.{TorchDiffKVBackend.__name__}")


PATCH = Patch(
    reason="MiMo-V2 chooses its backend without asking the platform, and Triton's crawls when interpreted.",
    retire_when="The platform chooses a backend for narrow values.",
    is_required=True,
    changes=("vllm.model_executor.models.mimo_v2:MiMoV2Attention.__init__",),
    set_up=_set_up,
)
