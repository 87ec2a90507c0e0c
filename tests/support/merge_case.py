"""A paged batch for the sink kernel, and its attention in float64 at positions inside the cache."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

import torch

from vllm_sink.kernels.rotation import Rotation, turns_per_token
from vllm_sink.kernels.sink_attention import Sinks

TAU = Fraction("6.28318530717958647692528676655900577")
# (pin, tokens before this step, tokens in this step): below, across and far beyond the window's edge.
REQUESTS = ((16, 5, 1), (5, 30, 23), (0, 90, 2), (70, 200, 3), (16, 40, 1), (16, 2**24 + 3, 2))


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
    block_size: int = 16
    soft_cap: float = 0.0
    is_fp8: bool = False
    is_token_major: bool = False
    padding: int = 3
    """Unused rows and tokens, as in a CUDA graph's batch."""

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
        second = first + (1 if self.interleaved else pairs)
        turned = torch.complex(heads[..., first], heads[..., second]) * factors
        result = heads.clone()
        result[..., first], result[..., second] = turned.real, turned.imag
        return result

    def scores(self, query, keys):
        keys = keys.repeat_interleave(self.heads // self.kv_heads, dim=1)
        scores = torch.einsum("hd,khd->hk", query[0], keys) / self.head_size**0.5
        return self.soft_cap * (scores / self.soft_cap).tanh() if self.soft_cap else scores

    def mix(self, scores, values):
        values = values.repeat_interleave(self.heads // self.kv_heads, dim=1)
        return torch.einsum("hk,khd->hd", scores.softmax(-1), values)

    def build(self, device="cpu"):
        """The arguments of `merge_sinks`, with the window's attention as output, and the expected output."""
        torch.manual_seed(0)
        cache_dtype = torch.float8_e4m3fn if self.is_fp8 else self.dtype
        key_scale, value_scale = torch.linspace(0.5, 0.9, self.kv_heads), torch.tensor([0.25])
        scales = (key_scale[:, None], value_scale) if self.is_fp8 else (1.0, 1.0)
        longest = max(before + count for _, before, count in self.requests)
        table = torch.zeros(
            len(self.requests) + self.padding, longest // self.block_size + 1, dtype=torch.int32
        )
        cache = torch.full((600, self.kv_heads, self.block_size, 2 * self.head_size), torch.nan)
        free_blocks = iter(torch.randperm(599) + 1)
        rows = []
        for row, (pin, before, count) in enumerate(self.requests):
            end = before + count
            kept = sorted({*range(min(pin, end)), *range(max(0, before - self.window + 1), end)})
            for column in {position // self.block_size for position in kept}:
                table[row, column] = next(free_blocks)
            drawn = torch.randn(2, len(kept), self.kv_heads, self.head_size)
            stored_keys, stored_values = drawn.to(cache_dtype).double()
            index = torch.tensor(kept)
            slots = table[row, index // self.block_size], slice(None), index % self.block_size
            cache[slots] = torch.cat((stored_keys, stored_values), dim=-1).float()
            keys = self.rotate(stored_keys * scales[0], [-position for position in kept])
            rows += [self._attend(pin, t, index, keys, stored_values * scales[1]) for t in range(before, end)]
        rows += [tuple(map(torch.ones_like, rows[0]))] * self.padding
        query, output, lse, expected = map(torch.stack, zip(*rows, strict=True))
        if self.is_token_major:
            cache = cache.transpose(1, 2).contiguous().transpose(1, 2)

        def padded(values, filler):
            return torch.tensor([*values, *[filler] * self.padding], dtype=torch.int32, device=device)

        starts = list(accumulate((count for *_, count in self.requests), initial=0))
        rotation = Rotation(turns_per_token(self.frequencies.to(device)), self.interleaved)
        pins = padded([pin for pin, *_ in self.requests], 16)
        return {
            "output": output.to(device, self.dtype),
            "lse": lse.T.contiguous().to(device, torch.float32),
            "query": query.to(device, self.dtype),
            "kv_cache": cache.to(device, cache_dtype),
            "block_table": table.to(device),
            "query_starts": padded(starts, starts[-1]),
            "seq_lens": padded([before + count for _, before, count in self.requests], 0),
            "sinks": Sinks(pins, self.window, self.trained_length, rotation),
            "scale": self.head_size**-0.5,
            "soft_cap": self.soft_cap,
            "key_scale": key_scale.to(device) if self.is_fp8 else None,
            "value_scale": value_scale.to(device) if self.is_fp8 else None,
        }, expected

    def _attend(self, pin, position, index, keys, values):
        query = torch.randn(1, self.heads, self.head_size).to(self.dtype).double()
        unrotated = self.rotate(query, [-position])
        in_window = (index > position - self.window) & (index <= position)
        is_sink = (index < pin) & (index <= position - self.window)
        window_scores = self.scores(
            unrotated, self.rotate(keys[in_window], (index[in_window] - position).tolist())
        )
        place = min(position, pin + self.window - 1, self.trained_length - 1)
        sink_scores = self.scores(unrotated, self.rotate(keys[is_sink], (index[is_sink] - place).tolist()))
        both = (
            torch.cat((sink_scores, window_scores), dim=-1),
            torch.cat((values[is_sink], values[in_window])),
        )
        return (
            query[0],
            self.mix(window_scores, values[in_window]),
            window_scores.logsumexp(-1),
            self.mix(*both),
        )


CASES = {
    "plain": Case(),
    "prefill": Case(requests=((70, 0, 150), (3, 500, 40)), padding=1),
    "many-requests": Case(requests=((0, 0, 1),) * 258 + ((16, 70, 2),), heads=2, kv_heads=1, padding=0),
    "interleaved": Case(interleaved=True),
    "partial": Case(head_size=80, rotary_size=20),
    "partial-interleaved": Case(rotary_size=8, interleaved=True),
    "no-rope": Case(rotary_size=0),
    "one-head-a-key": Case(heads=2),
    "wide-group": Case(heads=24, kv_heads=1),
    "odd-blocks": Case(block_size=7, is_token_major=True),
    "soft-cap": Case(soft_cap=1.5),
    "float16": Case(dtype=torch.float16),
    "fp8": Case(dtype=torch.float16, is_fp8=True),
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def check(case, merge_sinks, device="cpu"):
    arguments, expected = case.build(device)
    window_only = arguments["output"].cpu().clone()
    merge_sinks(**arguments)
    assert (arguments["output"].cpu() - expected).abs().max() < TOLERANCES[case.dtype]
    assert (window_only - expected).abs().max() > 0.1
