"""CPU mode's `memmove` writes what vLLM's own kernel writes."""

import pytest
import torch
from vllm.v1.worker.gpu import buffer_utils

from vllm_sink.cpu.staged_writes import apply_writes


@pytest.mark.parametrize("is_grouped", [False, True])
def test_writes_match_the_kernel(is_grouped):
    rows, starts, ends, groups = torch.tensor(
        [[2, 0, 1], [5, 0, 9], [3, 23, 24], [1, 0, 1]], dtype=torch.int32
    )
    contents = torch.arange(1, 25, dtype=torch.int32)

    def written_by(write):
        tables = [torch.zeros(3, width, dtype=torch.int32) for width in (32, 16)]
        addresses = torch.tensor([table.data_ptr() for table in tables], dtype=torch.uint64)
        where = (addresses, torch.tensor([32, 16])) if is_grouped else (tables[0], 32)
        options = {"BLOCK_SIZE": 16, "MULTI_GROUP": is_grouped}
        write(*where, rows, starts, contents, ends, groups if is_grouped else None, **options)
        return [table.tolist() for table in tables]

    expected = written_by(buffer_utils._apply_write_kernel[3, 2])
    assert expected[0][0][:20] == list(range(4, 24))
    assert written_by(apply_writes) == expected
