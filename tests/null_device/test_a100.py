"""An A100: FlashAttention 2, and Triton for what that cannot serve."""

import pytest

from null_device.checks import Checks
from null_device.rehearsal import RehearsalFailed, rehearse_policy
from null_device.setups import FP8, SETUPS, setups_on

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", setups_on("a100"), scope="class")
class TestSetups(Checks):
    pass


def test_an_fp8_cache_is_refused_with_the_cause():
    with pytest.raises(RehearsalFailed, match=r"requires SM89\+. Re-run with --kv-cache-dtype bfloat16"):
        rehearse_policy("a100-fp8", SETUPS["a100-llama"], *FP8)
