"""One layer's attention: the stock kernel for the window, and at most two launches for the rest.

Which kernels run, and on what grid, depends on shapes alone, as CUDA graphs need.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_sink.kernels.launcher import Launcher
from vllm_sink.kernels.rotation import Rotation
from vllm_sink.kernels.sink_attention import Layout, attend_to_sinks_kernel, merge_parts_kernel
from vllm_sink.kernels.tiling import FEW_PARTS, MAX_PARTS, Tiling, count_parts, padded_channels, tilings

SIDE = True
PDL1 = PDL2 = False
LATE = False


@dataclass(frozen=True)
class Sinks:
    """What one layer needs in order to attend to pinned tokens."""

    pins: torch.Tensor
    """Pinned tokens of each row of the batch. Refilled in place, so CUDA graphs may capture it."""
    window: int
    trained_length: int
    rotation: Rotation


class Step(NamedTuple):
    """A batch, for all layers of one KV cache group."""

    block_table: torch.Tensor
    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    narrow_lens: torch.Tensor
    """How many of each sequence's last tokens the stock kernel is given."""
    max_query_len: int
    has_edge: bool
    """Whether those may be fewer than the window, whose first tokens are then ours to score."""


class Parts(NamedTuple):
    """Unfinished softmaxes in float32: `[tokens, heads, parts]` top scores, sums of weights and values.

    A finished output is one part too. Its `tops` are then its log-sum-exp, `[heads, tokens]`, with no `sums`.
    """

    values: torch.Tensor
    tops: torch.Tensor
    sums: torch.Tensor | None = None
    count: int = 1  # type: ignore[assignment]


class Scratch:
    """Room for parts, shared by a worker's layers, which run in turn."""

    def __init__(self, device: torch.device) -> None:
        self.values = self.tops = self.sums = torch.empty(0, dtype=torch.float32, device=device)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def reserve(self, num_parts: int, head_size: int) -> None:
        """Call it while the model loads, so that vLLM counts the memory and no graph holds the old one."""
        if (size := num_parts * padded_channels(head_size)) > len(self.values):
            self.values = self.values.new_empty(size)
        if num_parts > len(self.tops):
            self.tops, self.sums = self.tops.new_empty(num_parts), self.sums.new_empty(num_parts)


class _Kernels:
    """Every form of the two kernels, for one layout of the tensors."""

    def __init__(self, layout: Layout, element_size: int) -> None:
        self.layout = layout
        self.tilings = tilings(layout.group, layout.channels, element_size)
        self.splitting = {tiling: self._attending(tiling) for tiling in self.tilings}
        self.finishing = {tiling: self._attending(tiling) for tiling in self.tilings}
        self.merging: dict[int, dict[int, tuple[int, Launcher]]] = {}

    def _attending(self, tiling: Tiling) -> Launcher:
        options = tiling.options
        if PDL1:
            options["launch_pdl"] = True
        return Launcher(attend_to_sinks_kernel, self.layout, tiling.rows, tiling.keys, PDL1, **options)

    def compile_all(self, inputs: tuple, own: tuple, stock: tuple, merged: tuple, segments: int) -> None:
        """The first call is part of vLLM's warm-up, and the first to show the tensors' strides."""
        for tiling in self.tilings:
            self.splitting[tiling].compile(*inputs, *own)
            if segments == 1:
                self.finishing[tiling].compile(*inputs, *stock)
        self.merging[segments] = {}
        for max_parts in (FEW_PARTS, MAX_PARTS):
            rows = max(1, MERGE_ELEMENTS // (max(max_parts, segments) * self.layout.channels))
            options = {"launch_pdl": True} if PDL2 else {}
            launcher = Launcher(merge_parts_kernel, self.layout, rows, max_parts, segments, PDL2, **options)
            launcher.compile(*merged, *stock)
            self.merging[segments][max_parts] = rows, launcher


MERGE_ELEMENTS = 4096


class SinkLayer:
    def __init__(
        self,
        sinks: Sinks,
        scratch: Scratch,
        scale: float,
        soft_cap: float = 0.0,
        key_scale: torch.Tensor | None = None,
        value_scale: torch.Tensor | None = None,
    ) -> None:
        """The last two are the scales of an fp8 cache."""
        self.sinks, self._scratch = sinks, scratch
        self._scale, self._soft_cap = scale, float(soft_cap)
        self._key_scale, self._value_scale = key_scale, value_scale
        self.kernels: dict[tuple, _Kernels] = {}

    def attend(
        self,
        query: torch.Tensor,
        kv_cache: torch.Tensor,
        step: Step,
        output: torch.Tensor,
        attend_to_window: Callable[[], Parts],
    ) -> None:
        """`query` and `output` are `[tokens, heads, head_size]`; `kv_cache` is `[blocks, kv_heads,
        block_size, key | value]`. `attend_to_window` launches the stock kernel."""
        kernels, scratch = self._kernels_for(query, kv_cache, step, output), self._scratch
        layout, num_tokens, num_requests = kernels.layout, query.shape[0], step.seq_lens.shape[0]
        num_rows, num_kv_heads = num_tokens * layout.num_heads, layout.num_heads // layout.group
        small, large = kernels.tilings
        tiling = large if num_tokens * layout.group > 2 * small.rows * num_requests else small
        tile_tokens = tiling.rows // layout.group
        num_tiles = num_requests + (num_tokens // tile_tokens if step.max_query_len > tile_tokens else 0)
        room = min(scratch.tops.shape[0], scratch.values.shape[0] // layout.channels) // num_rows
        num_parts = count_parts(num_tiles * num_kv_heads, step.has_edge, room)
        grid = (num_tiles, num_kv_heads, num_parts)

        inputs = (
            query,
            kv_cache,
            step.block_table,
            step.query_starts,
            step.seq_lens,
            step.narrow_lens,
            self.sinks.pins,
            self.sinks.rotation.turns,
            self._key_scale,
            self._value_scale,
            num_requests,
            step.max_query_len,
            int(step.has_edge),
        )
        own = (None, scratch.values, scratch.tops, scratch.sums, 0, 0)
        side = scratch.stream
        if SIDE and num_parts > 1 and side is not None and torch.cuda.is_current_stream_capturing():
            # A branch of the graph, so that our kernel runs beside the stock one and not after it.
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            if LATE:
                window = attend_to_window()
            with torch.cuda.stream(side):
                kernels.splitting[tiling](grid, *inputs, *own)
            if not LATE:
                window = attend_to_window()
            main.wait_stream(side)
        else:
            window = attend_to_window()
            if num_parts > 1 or window.count > 1:
                kernels.splitting[tiling](grid, *inputs, *own)

        stock = (
            output,
            window.values,
            window.tops,
            window.sums,
            window.tops.stride(0),
            window.tops.stride(-1),
        )
        merged = (step.query_starts, num_requests, num_tokens, *own[1:4], num_parts)
        if window.count not in kernels.merging:
            kernels.compile_all(inputs, own, stock, merged, window.count)
        if num_parts > 1 or window.count > 1:
            assert num_parts <= room
            rows, merge = kernels.merging[window.count][FEW_PARTS if num_parts <= FEW_PARTS else MAX_PARTS]
            merge((-(-num_rows // rows), 1, 1), *merged, *stock)
        else:
            kernels.finishing[tiling](grid, *inputs, *stock)

    def _kernels_for(
        self, query: torch.Tensor, kv_cache: torch.Tensor, step: Step, output: torch.Tensor
    ) -> _Kernels:
        key = (query.stride(), output.stride(), kv_cache.stride(), kv_cache.shape, step.block_table.stride(0))
        if (kernels := self.kernels.get(key)) is None:
            sinks, (_, num_heads, head_size) = self.sinks, query.shape
            layout = Layout(
                sinks.window,
                sinks.trained_length,
                len(sinks.rotation.turns),
                sinks.rotation.interleaved,
                self._scale,
                self._soft_cap,
                0 if self._key_scale is None else self._key_scale.numel(),
                0 if self._value_scale is None else self._value_scale.numel(),
                num_heads,
                num_heads // kv_cache.shape[1],
                head_size,
                padded_channels(head_size),
                kv_cache.shape[2],
                *query.stride()[:2],
                *output.stride()[:2],
                *kv_cache.stride()[:3],
                step.block_table.stride(0),
            )
            kernels = self.kernels[key] = _Kernels(layout, query.element_size())
        return kernels
