"""A paged batch for the sink kernel, and its attention in float64 at positions inside the cache."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate

import torch

from vllm_sink.kernels.rotation import Rotation, turns_per_token
from vllm_sink.kernels.sink_layer import Parts, Scratch, SinkLayer, Sinks, Step
from vllm_sink.kernels.tiling import padded_channels

TAU = Fraction("6.28318530717958647692528676655900577")
# (pin, tokens before this step, tokens in this step): below, across and far beyond the window's edge.
REQUESTS = ((16, 5, 1), (5, 30, 23), (0, 90, 2), (70, 200, 3), (16, 40, 1), (16, 2**24 + 3, 2))
QUERY_SCALE = torch.tensor([0.125])
FEW = (5, 38, 6), (70, 200, 3)
DECODES = tuple((pin, before, 1) for pin, before, _ in REQUESTS)


@dataclass(frozen=True)
class Case:
    requests: tuple = REQUESTS
    dtype: torch.dtype = torch.float32
    window: int = 40
    trained_length: int = 100
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 32
    rotary_size: int = 32
    interleaved: bool = False
    at_end: bool = False
    """Whether the rotary channels are a head's last."""
    narrow_values: int = 0
    """If not 0, the size of a value."""
    is_latent: bool = False
    """Values are the first channels of the keys."""
    has_alibi: bool = False
    has_distances: bool = False
    """Each token is told how far it turns back, as under M-RoPE."""
    block_size: int = 16
    soft_cap: float = 0.0
    is_fp8: bool = False
    has_fp8_query: bool = False
    is_token_major: bool = False
    """The cache, and the log-sum-exp as FlashAttention 2 returns it for one KV head."""
    padding: int = 3
    """Unused rows and tokens, as in a CUDA graph's batch."""
    has_edge: bool = False
    room: int = 3
    """For how many parts a row the scratch memory has room."""
    segments: int = 0
    """If not 0, the window comes in this many unfinished parts, as from vLLM's Triton kernel."""

    @property
    def value_size(self):
        return self.head_size - self.rotary_size if self.is_latent else self.narrow_values or self.head_size

    @property
    def slopes(self):
        return torch.linspace(0.002, 0.05, self.heads) * self.has_alibi

    def place(self, pin, position):
        """Where the pinned tokens see the query."""
        by_index = min(position, pin + self.window - 1, self.trained_length - 1)
        return by_index - position % 7 if self.has_distances else by_index

    @property
    def frequencies(self):
        return 1e4 ** -(torch.arange(0, self.rotary_size, 2) / max(self.rotary_size, 1))

    def rotate(self, heads, positions):
        """`[tokens, heads, channels]`, with angles reduced in exact arithmetic."""
        pairs = self.rotary_size // 2
        rates = [Fraction(rate) for rate in self.frequencies.tolist()]
        angles = [[float(position * rate % TAU) for rate in rates] for position in positions]
        factors = torch.exp(1j * torch.tensor(angles, dtype=torch.float64).view(len(heads), 1, pairs))
        first = torch.arange(pairs) * (2 if self.interleaved else 1)
        first += self.head_size - self.rotary_size if self.at_end else 0
        second = first + (1 if self.interleaved else pairs)
        turned = torch.complex(heads[..., first], heads[..., second]) * factors
        result = heads.clone()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result

    def scores(self, query, keys, offsets):
        """Of unrotated keys that stand at `offsets` from the query."""
        keys = self.rotate(keys, offsets.tolist()).repeat_interleave(self.heads // self.kv_heads, dim=1)
        scores = torch.einsum("hd,khd->hk", query[0], keys) / self.head_size**0.5
        scores = self.soft_cap * (scores / self.soft_cap).tanh() if self.soft_cap else scores
        return scores + self.slopes[:, None].double() * offsets

    def mix(self, scores, values):
        values = values.repeat_interleave(self.heads // self.kv_heads, dim=1)
        return torch.einsum("hk,khd->hd", scores.softmax(-1), values)

    def build(self, device="cpu"):
        """A layer, the arguments of its `attend`, and the expected output."""
        torch.manual_seed(0)
        cache_dtype = torch.float8_e4m3fn if self.is_fp8 else self.dtype
        key_scale, value_scale = torch.linspace(0.5, 0.9, self.kv_heads), torch.tensor([0.25])
        scales = (key_scale[:, None], value_scale) if self.is_fp8 else (1.0, 1.0)
        longest = max(before + count for _, before, count in self.requests)
        table = torch.zeros(
            len(self.requests) + self.padding, longest // self.block_size + 1, dtype=torch.int32
        )
        slot_size = self.head_size + (0 if self.is_latent else self.value_size)
        cache = torch.full((600, self.kv_heads, self.block_size, slot_size), torch.nan)
        free_blocks = iter(torch.randperm(599) + 1)
        rows, narrow_lens = [], []
        for row, (pin, before, count) in enumerate(self.requests):
            end = before + count
            kept = sorted({*range(min(pin, end)), *range(max(0, before - self.window + 1), end)})
            for column in {position // self.block_size for position in kept}:
                table[row, column] = next(free_blocks)
            stored = torch.randn(len(kept), self.kv_heads, slot_size).to(cache_dtype).double()
            stored_keys = stored[..., : self.head_size]
            stored_values = (
                stored[..., : self.value_size] if self.is_latent else stored[..., self.head_size :]
            )
            index = torch.tensor(kept)
            slots = table[row, index // self.block_size], slice(None), index % self.block_size
            cache[slots] = stored.float()
            keys = self.rotate(stored_keys * scales[0], [-position for position in kept])
            start = self._narrow_start(before, end)
            narrow_lens.append(end - start)
            values = stored_values * scales[1]
            rows += [self._attend(pin, t, before, start, index, keys, values) for t in range(before, end)]
        rows += [tuple(map(torch.ones_like, rows[0]))] * self.padding
        query, window_values, lse, expected = map(torch.stack, zip(*rows, strict=True))
        if self.is_token_major:
            cache = cache.transpose(1, 2).contiguous().transpose(1, 2)

        def padded(values, filler):
            return torch.tensor([*values, *[filler] * self.padding], dtype=torch.int32, device=device)

        starts = list(accumulate((count for *_, count in self.requests), initial=0))
        rotation = Rotation(turns_per_token(self.frequencies.to(device)), self.interleaved, self.at_end)
        pins = padded([pin for pin, *_ in self.requests], 16)
        distances = [t - self.place(pin, t) for pin, old, new in self.requests for t in range(old, old + new)]
        distances = padded(distances, 0) if self.has_distances else None
        scratch = Scratch(torch.device(device))
        scratch.reserve(self.room * len(query) * self.heads, self.value_size)
        for buffer in (scratch.values, scratch.tops, scratch.sums):
            buffer.fill_(torch.nan)
        layer = SinkLayer(
            Sinks(pins, 2**12, self.window, self.trained_length, rotation, distances),
            scratch,
            self.head_size**-0.5,
            self.soft_cap,
            tuple(x.to(device) if self.is_fp8 else None for x in (QUERY_SCALE, key_scale, value_scale)),
            self.slopes.to(device) if self.has_alibi else None,
        )
        step = Step(
            table.to(device),
            padded(starts, starts[-1]),
            padded([before + count for _, before, count in self.requests], 0),
            padded(narrow_lens, 0),
            max(count for *_, count in self.requests),
            self.has_edge,
        )
        output = window_values.to(device, self.dtype)
        tops = lse.to(device, torch.float32).T
        window = Parts(output, tops if self.is_token_major else tops.contiguous())
        if self.segments:
            output[: starts[-1]] = torch.nan
            window = Parts(*(x.to(device) for x in self._unfinish(window_values, lse)), self.segments)
        arguments = (
            self._store_query(query).to(device),
            cache.to(device, cache_dtype),
            step,
            output,
            lambda: window,
        )
        return layer, arguments, expected, window_values

    def _store_query(self, query):
        return (query / QUERY_SCALE).to(torch.float8_e4m3fn) if self.has_fp8_query else query.to(self.dtype)

    def _narrow_start(self, before, end):
        """The first token that the stock kernel is given."""
        block_starts = range(0, end + self.block_size, self.block_size)
        if self.has_edge:
            return block_starts[bisect_left(block_starts, end - self.window)]
        return block_starts[max(bisect_right(block_starts, before - self.window + 1) - 1, 0)]

    def _unfinish(self, values, lse):
        """The first and last segments hold the softmax between them; the others were never written."""
        shape = (*lse.shape, self.segments)
        part_values = torch.full((*shape, padded_channels(self.value_size)), torch.nan)
        tops, sums = torch.full(shape, -torch.inf), torch.full(shape, torch.nan)
        used = {0, self.segments - 1}
        for segment in used:
            total = 2.0 + segment
            sums[..., segment] = total
            tops[..., segment] = lse - math.log(total * len(used))
            part_values[..., segment, : self.value_size] = values * total
        return part_values, tops, sums

    def _attend(self, pin, position, first_position, narrow_start, index, keys, values):
        query = self._store_query(torch.randn(1, self.heads, self.head_size)).double()
        query = query * QUERY_SCALE if self.has_fp8_query else query
        unrotated = self.rotate(query, [-position])
        in_window = (index > position - self.window) & (index <= position)
        is_sink = (index < pin) & (index <= position - self.window)
        window_scores = self.scores(unrotated, keys[in_window], index[in_window] - position)
        sink_scores = self.scores(unrotated, keys[is_sink], index[is_sink] - self.place(pin, position))
        both = (
            torch.cat((sink_scores, window_scores), dim=-1),
            torch.cat((values[is_sink], values[in_window])),
        )
        is_stock = index[in_window] >= narrow_start
        return (
            query[0],
            self.mix(window_scores[:, is_stock], values[in_window][is_stock]),
            # vLLM's Triton kernel counts ALiBi from the step's first query.
            window_scores[:, is_stock].logsumexp(-1) + self.slopes * (position - first_position),
            self.mix(*both),
        )


CASES = {
    "plain": Case(),
    "prefill": Case(requests=((70, 0, 150), (3, 500, 40)), padding=1),
    "many-requests": Case(requests=((0, 0, 1),) * 258 + ((16, 70, 2),), heads=2, kv_heads=1, padding=0),
    "decode": Case(requests=DECODES),
    "long-pin": Case(requests=((1500, 5000, 1), (3, 900, 1)), window=150, block_size=64, room=32, padding=1),
    "interleaved": Case(interleaved=True),
    "partial": Case(head_size=80, rotary_size=20),
    "partial-interleaved": Case(rotary_size=8, interleaved=True),
    "rotary-end": Case(FEW, head_size=40, rotary_size=16, at_end=True, narrow_values=20, padding=1),
    "latent": Case(
        FEW,
        padding=1,
        kv_heads=1,
        head_size=48,
        rotary_size=16,
        interleaved=True,
        at_end=True,
        is_latent=True,
    ),
    "alibi": Case(FEW, rotary_size=0, has_alibi=True, padding=1),
    "given-distances": Case(FEW, has_distances=True, padding=1),
    "no-rope": Case(rotary_size=0),
    "one-head-a-key": Case(heads=2),
    "wide-group": Case(heads=24, kv_heads=1),
    "odd-blocks": Case(block_size=7, is_token_major=True),
    "soft-cap": Case(soft_cap=1.5),
    "float16": Case(dtype=torch.float16),
    "fp8": Case(dtype=torch.float16, is_fp8=True),
    "fp8-query": Case(dtype=torch.float16, is_fp8=True, has_fp8_query=True),
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def forms(case):
    """Each way to launch a case: split, unsplit, after each kind of stock kernel, and with an edge."""
    yield from (case, replace(case, room=1), replace(case, room=1, segments=1), replace(case, segments=4))
    if case.window >= case.block_size + max(count for *_, count in case.requests):
        yield replace(case, has_edge=True)


def check(case, device="cpu"):
    layer, (query, kv_cache, step, output, window), expected, window_only = case.build(device)
    layer.attend(query, kv_cache, step, output, window)
    assert (output.cpu() - expected).abs().max() < TOLERANCES[case.dtype]
    assert (window_only - expected).abs().max() > 0.1
