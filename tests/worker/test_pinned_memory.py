"""The allocator options of the user. tests/null_device shows that the tables are pinned at their own size."""

import pytest
import torch
from support.engine import Remote


def options_during_and_after(given):
    from vllm_sink.worker.pinned_memory import pinning_exact_sizes

    torch._C._accelerator_setAllocatorSettings(given)
    with pinning_exact_sizes():
        during = torch._C._accelerator_getAllocatorSettings()
    return during, torch._C._accelerator_getAllocatorSettings()


@pytest.mark.parametrize("given", ["", "max_split_size_mb:64,pinned_max_round_threshold_mb:512"])
def test_the_options_of_the_allocator_are_kept(given):
    with Remote() as child:
        during, after = child.call(lambda: options_during_and_after(given))
    assert during == f"{given},pinned_max_round_threshold_mb:1".lstrip(",")
    assert after == given
