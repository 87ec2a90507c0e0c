"""A B200: FlashAttention 4, which compiles each form of its kernels when it first needs it."""

from dataclasses import replace

import pytest

from null_device.checks import Checks
from null_device.rehearsal import rehearse_policy
from null_device.setups import FLASH, GEMMA_WITH_IMAGES, SETUPS, TRITON, setups_on
from null_device.workload import MEDIA_CASES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", setups_on("b200"), scope="class")
class TestSetups(Checks):
    pass


def test_without_the_warm_up_the_trace_shows_compiling():
    """The control for the check that nothing compiles."""
    cold = rehearse_policy("b200-cold", SETUPS["b200-ngram"], "--kernel-config.enable_jit_warmup=false")
    compiled = " ".join(kernel for _, kernel in cold.trace.events("compile"))
    assert "CuTe FlashAttentionForwardSm100" in compiled
    assert "Triton _ngram_finalize_kernel" in compiled


@pytest.mark.extra
def test_gemma_4_runs_its_large_heads_on_triton():
    """vLLM would accept FlashAttention for them, and fail in its first forward pass."""
    trace = rehearse_policy("b200-gemma4", replace(SETUPS["a100-gemma4"], gpu="b200")).trace
    assert trace.backends == {FLASH, TRITON}
    assert trace.events("replay")
    assert trace.events("mismatch") == trace.events("compile") == []


def test_gemmas_images_stay_on_flash_attention_and_only_they_compile_its_mask():
    trace = rehearse_policy("b200-images", GEMMA_WITH_IMAGES).trace
    assert trace.backends == {FLASH}
    assert trace.events("replay") and not trace.events("mismatch")
    assert "one image" in {case for case, _ in trace.events("compile")} <= MEDIA_CASES.keys()
