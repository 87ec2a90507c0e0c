"""An H100: FlashAttention 3, and FlashAttention 4 for an fp8 cache."""

import pytest

from null_device.checks import Checks
from null_device.rehearsal import RehearsalFailed, rehearse_policy
from null_device.setups import FP8, SETUPS, setups_on

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", setups_on("h100"), scope="class")
class TestSetups(Checks):
    pass


def test_flash_attention_3_is_refused_for_float16_with_an_fp8_cache():
    flags = ("--attention-backend=FLASH_ATTN", "--attention-config.flash_attn_version=3", "--dtype=float16")
    with pytest.raises(RehearsalFailed, match="FlashAttention 3 on this GPU needs --dtype bfloat16"):
        rehearse_policy("h100-float16-fp8", SETUPS["h100-llama"], *flags, *FP8)
