"""Divides a step's attention into tiles. All that is worked out here serves every layer of the same kind."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from vllm_sink.kernels.rotation import Rotation
from vllm_sink.kernels.sink_layer import Sinks
from vllm_sink.worker.attention.media_spans import Spans

# Short tiles keep a long prefill from scoring keys that are outside most of its windows.
MAX_QUERIES = 128
# Sequences share a tile while the copy of their keys stays small enough for the CPU's cache.
MAX_KEYS = 4096
# A lone decode is divided among the threads, in parts of at least so many keys.
MIN_PART_KEYS = 256
# Up to so many queries are turned by matrices, which takes one operation a layer.
MAX_TURN_MATRICES = 16
# Finite, so that a query that sees none of the pinned keys gives them no weight, instead of NaN.
HIDDEN = np.float32(-1e30)


class CacheShape(NamedTuple):
    """Token `t` of block `b` is row `b * rows_a_block + t * rows_a_token` of a layer's cache."""

    block_size: int
    rows_a_block: int
    rows_a_token: int


class _Run(NamedTuple):
    """Consecutive queries of one sequence."""

    row: int
    first_token: int
    first_position: int
    num_queries: int


@dataclass
class Keys:
    """The keys that a tile's queries may see, as many for each sequence."""

    cache_rows: torch.Tensor
    mask: torch.Tensor | None
    """`[sequences, 1, queries, keys]`, to be added to the scores."""
    num_parts: int
    """If more than one, there is one sequence, whose parts stand in the place of the sequences."""
    positions: np.ndarray
    query_positions: np.ndarray

    @cached_property
    def offsets(self) -> torch.Tensor:
        """From each query to each key, shaped as the mask."""
        offsets = (self.positions - self.query_positions).astype(np.float32)
        return torch.from_numpy(offsets.reshape(len(offsets) * self.num_parts, 1, offsets.shape[1], -1))


@dataclass
class Tile:
    """Equally many queries of each of some sequences."""

    tokens: slice
    num_sequences: int
    window: Keys
    pinned: Keys | None = None
    turns: torch.Tensor | None = None
    """For each query, the distance from its position in the text to that in the cache."""
    _matrices: dict[Rotation, torch.Tensor] = field(default_factory=dict)

    def turn_back(self, query: torch.Tensor, rotation: Rotation) -> torch.Tensor:
        """Float32 `[tokens, heads, head_size]` queries, as the pinned keys must see them."""
        if query.shape[0] > MAX_TURN_MATRICES:
            return rotation.apply(query, self.turns)
        if rotation not in self._matrices:
            identity = torch.eye(query.shape[-1], dtype=torch.float32).repeat(len(query), 1, 1)
            self._matrices[rotation] = rotation.apply(identity, self.turns)
        return torch.bmm(query, self._matrices[rotation])


@dataclass
class Batch:
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    spans: Spans = field(default_factory=dict)
    _tiles: dict[tuple, list[Tile]] = field(default_factory=dict)

    def tiles(self, cache: CacheShape, window: int, sinks: Sinks | None, sees_ahead: bool) -> list[Tile]:
        spans = self.spans if sees_ahead else {}
        kind = cache, window, sinks and sinks.distances is None, bool(spans)
        if kind not in self._tiles:
            self._tiles[kind] = [
                self._tile(runs, cache, window, sinks, spans) for runs in self._groups(window)
            ]
        return self._tiles[kind]

    def _runs(self) -> Iterator[_Run]:
        starts, seq_lens = self.query_start_loc.tolist(), self.seq_lens.tolist()
        for row, (start, end, seq_len) in enumerate(zip(starts, starts[1:], seq_lens, strict=False)):
            for first in range(start, end, MAX_QUERIES):
                yield _Run(row, first, max(seq_len - end, -start) + first, min(MAX_QUERIES, end - first))

    def _groups(self, window: int) -> Iterator[list[_Run]]:
        group: list[_Run] = []
        most_keys = 0
        for run in self._runs():
            num_keys = min(run.first_position, window - 1) + run.num_queries
            most_keys = max(most_keys, num_keys)
            size = len(group) + 1
            if group and (
                run.num_queries != group[0].num_queries
                or size * run.num_queries > MAX_QUERIES
                or size * most_keys > MAX_KEYS
            ):
                yield group
                group, most_keys = [], num_keys
            group.append(run)
        if group:
            yield group

    def _tile(
        self, runs: list[_Run], cache: CacheShape, window: int, sinks: Sinks | None, spans: Spans
    ) -> Tile:
        """Its arrays are `[sequences, queries, keys]`, or broadcast to that."""
        first_token, num_queries = runs[0].first_token, runs[0].num_queries
        rows, _, first_positions, _ = np.array(runs).T[..., None, None]
        positions = first_positions + np.arange(num_queries)[:, None]
        last_seen = _last_seen(runs, positions, spans) if spans else positions
        last_positions = last_seen[:, -1:]

        def keys_at(
            key_positions: np.ndarray, is_visible: np.ndarray, seen_from: np.ndarray, num_parts: int = 1
        ) -> Keys:
            # A slot that no query sees may hold NaN, which a mask does not stop. The newest token's cannot.
            read = np.where(is_visible.any(axis=1, keepdims=True), key_positions, last_positions)
            columns, offsets = np.divmod(read, cache.block_size)
            blocks = self.block_table.numpy()[rows, columns].astype(np.int64)
            cache_rows = blocks * cache.rows_a_block + offsets * cache.rows_a_token
            is_hidden = ~is_visible.reshape(len(runs) * num_parts, 1, num_queries, -1)
            mask = torch.from_numpy(is_hidden * HIDDEN) if is_hidden.any() else None
            return Keys(torch.from_numpy(cache_rows.ravel()), mask, num_parts, key_positions, seen_from)

        starts = np.maximum(first_positions - (window - 1), 0)
        num_keys = int((last_positions - starts).max()) + 1
        num_parts = (
            max(1, min(torch.get_num_threads(), num_keys // MIN_PART_KEYS)) if positions.size == 1 else 1
        )
        recent = starts + np.arange(num_keys + -num_keys % num_parts)
        in_window = keys_at(
            recent, (recent <= last_seen) & (recent > positions - window), positions, num_parts
        )
        tile = Tile(slice(first_token, first_token + len(runs) * num_queries), len(runs), in_window)
        if sinks is None:
            return tile
        pins = sinks.pins.numpy()[rows]
        num_left_window = np.minimum(pins, positions + 1 - window)
        if (most := num_left_window.max()) > 0:
            in_cache = np.minimum(positions, np.minimum(pins + window, sinks.trained_length) - 1)
            tile.pinned = keys_at(np.arange(most), np.arange(most) < num_left_window, in_cache)
            by_index = torch.from_numpy((in_cache - positions).ravel())
            tile.turns = by_index if sinks.distances is None else -sinks.distances[tile.tokens]
        return tile


def _last_seen(runs: list[_Run], positions: np.ndarray, spans: Spans) -> np.ndarray:
    last_seen = positions.copy()
    for run, of_run in zip(runs, last_seen, strict=True):
        for first, last in spans.get(run.row, ()):
            of_run[(first <= of_run) & (of_run <= last)] = last
    return last_seen
