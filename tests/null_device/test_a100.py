"""An A100: FlashAttention 2, and Triton for what that cannot serve."""

from dataclasses import replace

import pytest

from null_device.checks import Checks
from null_device.rehearsal import RehearsalFailed, rehearse_policy
from null_device.setups import FP8, GEMMA_WITH_IMAGES, SETUPS, setups_on

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", setups_on("a100"), scope="class")
class TestSetups(Checks):
    pass


def test_an_fp8_cache_is_refused_with_the_cause():
    with pytest.raises(RehearsalFailed, match=r"requires SM89\+. Re-run with --kv-cache-dtype bfloat16"):
        rehearse_policy("a100-fp8", SETUPS["a100-llama"], *FP8)


def test_gemmas_images_are_refused_on_flash_attention_2_with_the_cause():
    with pytest.raises(RehearsalFailed, match=r"requires FlashAttention v4.*--language-model-only"):
        rehearse_policy(
            "a100-images", replace(GEMMA_WITH_IMAGES, gpu="a100"), "--attention-backend=FLASH_ATTN"
        )
