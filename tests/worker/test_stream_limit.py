"""The largest stream limit is the longest prompt for which vLLM's kernels have a launch grid."""

import pytest
import torch
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.sample import penalties

from vllm_sink.policy import MAX_STREAM_LIMIT, Settings

CUDA_MAX_GRID_HEIGHT = 65535


class GridSpy:
    def __getitem__(self, grid):
        self.grid = grid
        return lambda *args, **kwargs: None


def copying_height(length, monkeypatch):
    return buffer_utils._num_write_chunks(length)


def penalty_height(length, monkeypatch):
    monkeypatch.setattr(penalties, "_bincount_kernel", spy := GridSpy())
    row, table = torch.zeros(1, dtype=torch.int32), torch.zeros(1, 1, dtype=torch.int32)
    penalties.bincount(row, table, row, row, table, table, length)
    return spy.grid[1]


@pytest.mark.parametrize("height", [copying_height, penalty_height])
def test_one_more_token_would_pass_the_grid(height, monkeypatch):
    assert height(MAX_STREAM_LIMIT, monkeypatch) == CUDA_MAX_GRID_HEIGHT
    assert height(MAX_STREAM_LIMIT + 1, monkeypatch) > CUDA_MAX_GRID_HEIGHT


def test_the_largest_limit_is_accepted():
    policy = Settings("sink", stream_limit=MAX_STREAM_LIMIT).resolve(512, 512, 2)
    assert policy.stream_limit == 67_107_840
