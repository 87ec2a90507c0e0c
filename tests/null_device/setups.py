"""The set-ups. Between them they cover each GPU, head size, backend, cache type and kind of draft."""

from dataclasses import dataclass

import pytest

FLASH, TRITON = "FLASH_ATTN", "TRITON_ATTN"
FP8 = ("--kv-cache-dtype", "fp8")


@dataclass(frozen=True)
class Setup:
    gpu: str
    model: str
    backend: str
    """The one that the policy must choose by itself. Stock vLLM is told to use it."""
    flags: tuple[str, ...] = ()
    stock_flags: tuple[str, ...] = ()
    """What stock vLLM needs besides, in order to run its fastest kernel of that backend."""
    media: str | None = None
    """For a model that is shown images, the family in `support/media_models.py` whose processor it has."""


def speculation(method, draft=None):
    """A rehearsal runs in the folder of the models, so a model's name is also its path."""
    flags = (f"--speculative-config.method={method}", "--speculative-config.num_speculative_tokens=3")
    return flags if draft is None else (*flags, f"--speculative-config.model={draft}")


LARGE_BLOCKS = ("--block-size", "128")

SETUPS = {
    "a100-llama": Setup("a100", "llama-8b", FLASH, ("--enable-trace-replay",)),
    "a100-eagle": Setup("a100", "llama-8b", FLASH, speculation("eagle", "llama-8b-eagle")),
    "l4-qwen3.5": Setup("l4", "qwen3.5", FLASH),
    "h100-llama": Setup("h100", "llama-1b", FLASH),
    "h100-qwen3.5": Setup("h100", "qwen3.5-yarn", FLASH, media="qwen3.5"),
    "h100-deepseek": Setup("h100", "deepseek", "FLASH_ATTN_MLA"),
    "h100-gpt-oss": Setup("h100", "gpt-oss", FLASH),
    "h100-draft": Setup("h100", "qwen3", FLASH, speculation("draft_model", "qwen3-draft")),
    "h100-suffix": Setup("h100", "llama-1b", FLASH, speculation("suffix")),
    "h100-fp8": Setup("h100", "qwen3", FLASH, FP8),
    "b200-qwen3": Setup("b200", "qwen3", FLASH, stock_flags=LARGE_BLOCKS),
    "b200-ngram": Setup("b200", "llama-1b", FLASH, speculation("ngram"), stock_flags=LARGE_BLOCKS),
    "b200-qwen3.5": Setup("b200", "qwen3.5", FLASH, stock_flags=LARGE_BLOCKS),
    "t4-llama": Setup("t4", "llama-1b", TRITON, ("--dtype", "float16")),
    "a100-gpt-oss": Setup("a100", "gpt-oss", TRITON),
    "a100-gemma4": Setup("a100", "gemma4", TRITON),
    "l4-fp8": Setup("l4", "qwen3", TRITON, FP8),
    "h100-float32": Setup("h100", "qwen3", TRITON, ("--dtype", "float32")),
    "b200-float16-fp8": Setup("b200", "qwen3", TRITON, ("--dtype", "float16", *FP8)),
    "a100-deepseek": Setup("a100", "deepseek", "TRITON_MLA"),
    "b200-deepseek": Setup("b200", "deepseek", "CUTLASS_MLA"),
    "h100-glm": Setup("h100", "glm-4.7-flash", "FLASH_ATTN_MLA", ("--moe-backend=triton",)),
    "h100-mistral-large": Setup("h100", "mistral-large", "FLASH_ATTN_MLA"),
    "h100-ministral": Setup("h100", "ministral", FLASH),
    "h100-llama4": Setup(
        "h100", "llama4", FLASH, ('--override-generation-config={"attn_temperature_tuning": true}',)
    ),
    "h100-mimo": Setup("h100", "mimo-v2", "FLASH_ATTN_DIFFKV"),
    "a100-mimo": Setup("a100", "mimo-v2", "TRITON_ATTN_DIFFKV"),
    "h100-bloom": Setup("h100", "bloom", TRITON),
}
GEMMA_WITH_IMAGES = Setup("b200", "gemma3-vision", FLASH, media="gemma3")
# CI has time for these. The others are marked `extra`.
IN_CI = {"a100-llama", "a100-gemma4", "t4-llama", "b200-qwen3"}
IN_CI |= {"h100-llama", "h100-qwen3.5", "h100-deepseek", "h100-gpt-oss", "h100-fp8"}
IN_CI |= {"a100-eagle", "h100-mimo", "h100-bloom"}
# vLLM's chunked layers allow no full graph and wait for the device, so the checks do not apply.
UNCHECKED = ("h100-llama4",)


def setups_on(*gpus):
    names = [name for name, setup in SETUPS.items() if setup.gpu in gpus and name not in UNCHECKED]
    return [pytest.param(name, marks=() if name in IN_CI else pytest.mark.extra) for name in names]
