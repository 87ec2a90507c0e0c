"""Shows each stream to the stock attention kernel as a short sequence: just the blocks of its window.

The kernel then plans its work as for any sequence of that length. A decode step goes further and gives it
only whole blocks, with no window to mask, since a window takes most kernels off their fastest path. The sink
kernel scores the rest of the window, its *edge*.
"""

import copy
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.math_utils import cdiv, round_down, round_up
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata, max_decode_query_len

from vllm_sink.kernels.block_tables import narrow_table_kernel
from vllm_sink.kernels.sink_layer import Step
from vllm_sink.worker.attention.media_spans import open_spans, query_ranges

NO_WINDOW = (-1, -1)


def stock_window(step: Step, window: int) -> tuple[int, int]:
    """How far the stock kernel lets a query see to the left and to the right."""
    return NO_WINDOW if step.has_edge else (window - 1, 0)


class NarrowingBuilder(AttentionMetadataBuilder):
    """Goes before a stock builder. Its metadata gains `sink_step`: None if no token has left a window."""

    step: Step | None = None
    """Of the metadata that is being built."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self.window: int = layer.sliding_window
        self._block_size, scheduler = kv_cache_spec.block_size, vllm_config.scheduler_config
        decode_len = max_decode_query_len(vllm_config)
        # A model's own local layers have no sink kernel, and a tiny window may have no whole block.
        can_leave_edge = hasattr(layer.impl, "pinned") and self.window >= self._block_size + decode_len
        self._max_edge_query_len = decode_len if can_leave_edge else 0
        self._max_captured_query_len = 0
        longest = self._longest_narrow_len(scheduler.max_num_batched_tokens + decode_len)
        shape = scheduler.max_num_seqs, round_up(cdiv(longest, self._block_size) + 16, 16)
        self._narrow_table = torch.zeros(shape, dtype=torch.int32, device=device)
        self._narrow_lens = torch.zeros(scheduler.max_num_seqs, dtype=torch.int32, device=device)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Any:
        self._max_captured_query_len = max(self._max_captured_query_len, common_attn_metadata.max_query_len)
        return super().build_for_cudagraph_capture(common_attn_metadata)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        common, query_len = copy.copy(common_attn_metadata), common_attn_metadata.max_query_len
        if query_len <= self._max_captured_query_len:
            # A graph may replay this step, so nothing that the host decides may depend on the real lengths.
            common.max_seq_len = self.vllm_config.model_config.max_model_len
        self.step, table = None, common.block_table_tensor
        common.mm_req_doc_ranges = open_spans(common) or None
        if common.max_seq_len > self.window:
            self.step = self._plan(common)
            self._narrow(self.step)
            if common.mm_req_doc_ranges:
                self._narrow_spans(common, self.step)
            table, common.seq_lens = self._narrow_table[: len(common.seq_lens)], self.step.narrow_lens
            longest = self.window if self.step.has_edge else self._longest_narrow_len(query_len)
            common.max_seq_len = min(common.max_seq_len, longest)
        # Some kernels split their work by the table's width.
        common.block_table_tensor = table[:, : cdiv(max(common.max_seq_len, self.window), self._block_size)]
        metadata = super().build(common_prefix_len, common, fast_build)
        metadata.sink_step = self.step
        return metadata

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """A draft model has made each sequence one token longer."""
        self.step = metadata.sink_step
        if self.step is not None:
            self._narrow(self.step)
        super().update_draft_decode_metadata(metadata)

    def _longest_narrow_len(self, query_len: int) -> int:
        return self.window + self._block_size + query_len

    def _leaves_edge(self, common: CommonAttentionMetadata) -> bool:
        # A graph of mixed batches was captured with a window, and is replayed for decodes too.
        has_mixed_graphs = self.vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL
        return common.max_query_len <= self._max_edge_query_len and not has_mixed_graphs

    def _plan(self, common: CommonAttentionMetadata) -> Step:
        return Step(
            common.block_table_tensor,
            common.query_start_loc,
            common.seq_lens,
            self._narrow_lens[: len(common.seq_lens)],
            common.max_query_len,
            self._leaves_edge(common),
        )

    def _narrow_spans(self, common: CommonAttentionMetadata, step: Step) -> None:
        """Count from where `narrow_table_kernel` makes each sequence start."""
        size, window = self._block_size, self.window
        starts = [
            max(
                round_up(queries.stop - window, size)
                if step.has_edge
                else round_down(queries.start - window + 1, size),
                0,
            )
            for queries in query_ranges(common)
        ]
        lengths = common.seq_lens_cpu_upper_bound[: len(starts)]
        common.seq_lens_cpu_upper_bound = lengths - lengths.new_tensor(starts)
        common.mm_req_doc_ranges = {
            row: [(first - starts[row], last - starts[row]) for first, last in spans]
            for row, spans in common.mm_req_doc_ranges.items()
        }

    def _narrow(self, step: Step) -> None:
        narrow_table_kernel[(len(step.seq_lens),)](
            step.block_table,
            step.query_starts,
            step.seq_lens,
            self._narrow_table,
            step.narrow_lens,
            int(step.has_edge),
            TABLE_STRIDE=step.block_table.stride(0),
            NARROW_STRIDE=self._narrow_table.stride(0),
            WINDOW=self.window,
            BLOCK_SIZE=self._block_size,
            TILE=512,
        )
