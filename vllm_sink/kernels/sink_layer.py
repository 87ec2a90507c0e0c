"""One layer's attention: the stock kernel for the window, and at most two launches for the rest.

Which kernels run, and on what grid, depends on shapes alone, as CUDA graphs need.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm_sink.kernels.launcher import Grid, Launcher
from vllm_sink.kernels.rotation import Rotation
from vllm_sink.kernels.sink_attention import Layout, attend_to_sinks_kernel, merge_parts_kernel
from vllm_sink.kernels.tiling import (
    FEW_PARTS,
    MAX_PARTS,
    Tiling,
    count_parts,
    merged_rows,
    padded_channels,
    tilings,
)


@dataclass(frozen=True)
class Sinks:
    """What one layer needs in order to attend to pinned tokens."""

    pins: torch.Tensor
    """Pinned tokens of each row of the batch. Refilled in place, so CUDA graphs may capture it."""
    max_pin: int
    window: int
    trained_length: int
    rotation: Rotation
    distances: torch.Tensor | None = None
    """How far each token of the batch turns back, where that does not follow from its index."""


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
    pins: torch.Tensor | None = None
    """Of its rows, if they are not the first rows of the batch."""


class Query(NamedTuple):
    """`[tokens, heads, channels]`, in two tensors where only the end of a head turns."""

    plain: torch.Tensor | None
    turning: torch.Tensor


class Parts(NamedTuple):
    """Unfinished softmaxes in float32: `[tokens, heads, parts]` top scores, sums of weights and values.

    A finished output is one part too. Its `tops` are then its log-sum-exp, `[heads, tokens]`, with no `sums`.
    """

    values: torch.Tensor
    tops: torch.Tensor
    sums: torch.Tensor | None = None
    num_parts: int = 1


class Scratch:
    """Room for parts, and a stream to compute them on. A worker's layers share it, since they run in turn."""

    def __init__(self, device: torch.device) -> None:
        self.values = self.tops = self.sums = torch.empty(0, dtype=torch.float32, device=device)
        self.side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def reserve(self, num_parts: int, value_size: int) -> None:
        """Call it while the model loads, so that vLLM counts the memory and no graph holds the old one."""
        if (size := num_parts * padded_channels(value_size)) > len(self.values):
            self.values = self.values.new_empty(size)
        if num_parts > len(self.tops):
            self.tops, self.sums = self.tops.new_empty(num_parts), self.sums.new_empty(num_parts)

    def parts_a_row(self, num_rows: int, channels: int) -> int:
        return min(self.tops.shape[0], self.values.shape[0] // channels) // num_rows


class _Kernels:
    """Every form of the two kernels, for one layout of the tensors."""

    def __init__(self, layout: Layout, element_size: int) -> None:
        self.layout = layout
        widest = max(layout.channels, layout.plain_channels, layout.value_channels)
        self.decode_tiling, self.prefill_tiling = tilings(layout.group, widest, element_size)
        self.splitting, self.finishing = (
            {
                tiling: Launcher(attend_to_sinks_kernel, layout, tiling.rows, tiling.keys, **tiling.options)
                for tiling in (self.decode_tiling, self.prefill_tiling)
            }
            for _ in range(2)
        )
        self.merging: dict[int, dict[int, tuple[Launcher, int]]] = {}
        """With the rows that a program finishes; by the stock kernel's parts, then the most of ours."""

    def compile_all(self, inputs: tuple, own: tuple, stock: tuple, merged: tuple, stock_parts: int) -> None:
        for launcher in self.splitting.values():
            launcher.compile(*inputs, *own)
        if stock_parts == 1:
            for launcher in self.finishing.values():
                launcher.compile(*inputs, *stock)
        self.merging[stock_parts] = {}
        for max_parts in (FEW_PARTS, MAX_PARTS):
            rows = merged_rows(max(max_parts, stock_parts), self.layout.value_channels)
            launcher = Launcher(merge_parts_kernel, self.layout, rows, max_parts, stock_parts)
            launcher.compile(*merged, *stock)
            self.merging[stock_parts][max_parts] = launcher, rows


class SinkLayer:
    def __init__(
        self,
        sinks: Sinks,
        scratch: Scratch,
        scale: float,
        soft_cap: float = 0.0,
        fp8_scales: tuple[torch.Tensor | None, ...] = (None, None, None),
        alibi_slopes: torch.Tensor | None = None,
    ) -> None:
        """`fp8_scales` are for an fp8 cache: of the query (if it is fp8 too), the keys and the values."""
        self._sinks, self._scratch = sinks, scratch
        self._scale, self._soft_cap = scale, float(soft_cap)
        self._fp8_scales, self._alibi_slopes = fp8_scales, alibi_slopes
        self._kernels: dict[tuple, _Kernels] = {}

    def attend(
        self,
        query: torch.Tensor | Query,
        kv_cache: torch.Tensor,
        step: Step,
        output: torch.Tensor,
        attend_to_window: Callable[[], Parts],
    ) -> None:
        """Write the layer's attention to `output`. `attend_to_window` launches the stock kernel.

        `query` and `output` are `[tokens, heads, channels]`, and `kv_cache` is
        `[blocks, kv_heads, block_size, key | value]`. A latent cache has keys alone, which start with values.
        """
        sinks = self._sinks
        if not isinstance(query, Query):
            start = sinks.rotation.first_channel(query.shape[-1])
            query = Query(query[..., :start], query[..., start:]) if start else Query(None, query)
        kernels, scratch = self._kernels_for(query, kv_cache, step, output), self._scratch
        num_tokens, num_requests = output.shape[0], step.seq_lens.shape[0]
        tiling, grid = self._plan(kernels, step, num_tokens, num_requests)
        num_parts = grid[2]
        pins = sinks.pins if step.pins is None else step.pins
        batch = step.block_table, step.query_starts, step.seq_lens, step.narrow_lens, pins, sinks.distances
        layer = sinks.rotation.turns, self._alibi_slopes, *self._fp8_scales
        # Some backends lay absorbed queries out by head, so this stride changes with the batch.
        plain_head_stride = 0 if query.plain is None else query.plain.stride(1)
        inputs = (
            *query,
            plain_head_stride,
            kv_cache,
            *batch,
            *layer,
            num_requests,
            step.max_query_len,
            int(step.has_edge),
        )
        buffers = scratch.values, scratch.tops, scratch.sums
        own = None, *buffers, 0, 0

        if num_parts > 1 and scratch.side_stream and torch.cuda.is_current_stream_capturing():
            # A branch of the graph, so that our kernel runs beside the stock one and not after it.
            main_stream = torch.cuda.current_stream()
            scratch.side_stream.wait_stream(main_stream)
            with torch.cuda.stream(scratch.side_stream):
                kernels.splitting[tiling](grid, *inputs, *own)
            window = attend_to_window()
            main_stream.wait_stream(scratch.side_stream)
        else:
            window = attend_to_window()
            if num_parts > 1 or window.num_parts > 1:
                kernels.splitting[tiling](grid, *inputs, *own)

        stock = output, window.values, window.tops, window.sums, window.tops.stride(0), window.tops.stride(-1)
        merged = step.query_starts, num_requests, num_tokens, *buffers, num_parts
        if window.num_parts not in kernels.merging:
            # The first call is part of the warm-up, and the first to show the tensors' types.
            kernels.compile_all(inputs, own, stock, merged, window.num_parts)
        if num_parts == 1 and window.num_parts == 1:
            kernels.finishing[tiling](grid, *inputs, *stock)
            return
        merge, rows = kernels.merging[window.num_parts][FEW_PARTS if num_parts <= FEW_PARTS else MAX_PARTS]
        num_programs = -(-num_tokens * kernels.layout.num_heads // rows)
        merge((num_programs, 1, 1), *merged, *stock)

    def _plan(self, kernels: _Kernels, step: Step, num_tokens: int, num_requests: int) -> tuple[Tiling, Grid]:
        """The grid is tiles of tokens by KV heads by parts."""
        layout, tiling = kernels.layout, kernels.decode_tiling
        if num_tokens * layout.group > 2 * tiling.rows * num_requests:
            tiling = kernels.prefill_tiling
        tile_tokens, num_kv_heads = tiling.rows // layout.group, layout.num_heads // layout.group
        num_tiles = num_requests + (num_tokens // tile_tokens if step.max_query_len > tile_tokens else 0)
        room = self._scratch.parts_a_row(num_tokens * layout.num_heads, layout.value_channels)
        key_tiles = -(-self._sinks.max_pin // tiling.keys)
        num_parts = count_parts(num_tiles * num_kv_heads, key_tiles, step.has_edge, room)
        return tiling, (num_tiles, num_kv_heads, num_parts)

    def _kernels_for(
        self, whole: Query, kv_cache: torch.Tensor, step: Step, output: torch.Tensor
    ) -> _Kernels:
        plain, query = whole
        plain_stride, table_stride = 0 if plain is None else plain.stride(0), step.block_table.stride(0)
        cache_layout = kv_cache.stride(), kv_cache.shape[1], kv_cache.shape[2]
        key = query.stride(), plain_stride, output.stride(), cache_layout, table_stride
        if (kernels := self._kernels.get(key)) is not None:
            return kernels
        sinks, (_, num_heads, head_size) = self._sinks, query.shape
        plain_size, value_size = 0 if plain is None else plain.shape[-1], output.shape[-1]
        is_latent = kv_cache.shape[-1] == plain_size + head_size
        num_scales = [0 if scale is None else scale.numel() for scale in self._fp8_scales]
        layout = Layout(
            window=sinks.window,
            trained_length=sinks.trained_length,
            num_pairs=len(sinks.rotation.turns),
            interleaved=sinks.rotation.interleaved,
            scale=self._scale,
            soft_cap=self._soft_cap,
            num_query_scales=num_scales[0] if query.element_size() == 1 else 0,
            num_key_scales=num_scales[1],
            num_value_scales=num_scales[2],
            num_heads=num_heads,
            group=num_heads // kv_cache.shape[1],
            head_size=head_size,
            channels=padded_channels(head_size),
            plain_size=plain_size,
            plain_channels=padded_channels(plain_size),
            value_size=value_size,
            value_channels=padded_channels(value_size),
            value_start=0 if is_latent else plain_size + head_size,
            block_size=kv_cache.shape[2],
            query_token_stride=query.stride(0),
            query_head_stride=query.stride(1),
            plain_token_stride=plain_stride,
            output_token_stride=output.stride(0),
            output_head_stride=output.stride(1),
            cache_block_stride=kv_cache.stride(0),
            cache_head_stride=kv_cache.stride(1),
            cache_token_stride=kv_cache.stride(2),
            table_stride=table_stride,
        )
        kernels = self._kernels[key] = _Kernels(layout, query.element_size())
        return kernels
