"""The worker's view of each request's pin, and block tables that keep the pinned columns."""

import numpy as np
import torch
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from vllm_sink.kernels.block_tables import gather_live_columns_kernel


class Pins:
    """Pinned tokens by request slot, and in the order of the current batch."""

    def __init__(self, max_num_reqs: int, max_num_rows: int, device: torch.device) -> None:
        self.by_slot = UvaBackedTensor(max_num_reqs, dtype=torch.int32)
        self.by_row = torch.zeros(max_num_rows, dtype=torch.int32, device=device)
        self.by_row_on_host: np.ndarray = np.zeros(max_num_rows, dtype=np.int32)


class SinkBlockTables(BlockTables):
    """The stock gather nulls the pinned columns and walks rows at full width."""

    _num_dirty_rows: int
    pins: Pins
    is_pinning: torch.Tensor
    """1 for each KV cache group whose layers attend to pinned tokens, else 0."""

    def gather_block_tables(
        self, idx_mapping: torch.Tensor, num_reqs_padded: int, num_computed_tokens: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        num_rows = max(num_reqs_padded, self._num_dirty_rows)
        self._num_dirty_rows = idx_mapping.shape[0]
        gather_live_columns_kernel[self.num_kv_cache_groups, num_rows](
            idx_mapping,
            idx_mapping.shape[0],
            self.block_table_ptrs,
            self.input_block_table_ptrs,
            self.block_table_strides,
            self.block_sizes_tensor,
            self.sliding_window_reach,
            self.is_pinning,
            self.num_blocks.gpu,
            self.num_blocks.gpu.stride(0),
            num_computed_tokens,
            self.pins.by_slot.gpu,
            self.pins.by_row,
            TILE=1024,
        )
        return tuple(table[:num_reqs_padded] for table in self.input_block_tables)
