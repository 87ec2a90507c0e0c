"""Turns queries back to their place in the cache, inside a Triton kernel."""

import triton
import triton.language as tl

from vllm_sink.kernels.rotation import RADIANS_PER_PHASE_UNIT

_RADIANS_PER_PHASE_UNIT = tl.constexpr(RADIANS_PER_PHASE_UNIT)
_QUARTER_TURN = tl.constexpr(2**30)


@triton.jit
def _sine(phases):  # type: ignore[no-untyped-def]
    """Of int32 fractions of a turn. `tl.sin` must allow for any angle, which takes a stack on the GPU."""
    is_past_the_peak = (phases ^ (phases << 1)) < 0
    mirrored = tl.where(is_past_the_peak, _QUARTER_TURN - (phases - _QUARTER_TURN), phases)
    angles = mirrored.to(tl.float32) * _RADIANS_PER_PHASE_UNIT
    # Within a quarter turn, six terms of the Taylor series are as exact as float32.
    squares, series = angles * angles, 1.0
    for power in tl.static_range(11, 1, -2):
        series = 1.0 - series * squares * (1.0 / (power * (power - 1)))
    return angles * series


@triton.jit
def _load_unpacked(pointers, mask):  # type: ignore[no-untyped-def]
    """An fp8 query is turned in float16, which holds it exactly, so that it is not rounded to fp8 twice."""
    values = tl.load(pointers, mask, other=0.0)
    if values.dtype.is_fp8():
        values = values.to(tl.float16)
    return values


@triton.jit
def load_turned_back(  # type: ignore[no-untyped-def]
    query_rows, mask, distances, turns, channels, NUM_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """`Rotation.apply(query, -distances)`, for rows of one head each."""
    query = _load_unpacked(query_rows[:, None] + channels[None, :], mask)
    if NUM_PAIRS > 0:
        is_rotary = channels < 2 * NUM_PAIRS
        if INTERLEAVED:
            is_first, pairs = channels % 2 == 0, channels // 2
            first, second = tl.split(tl.reshape(query, (query.shape[0], query.shape[1] // 2, 2)))
            partner = tl.interleave(second, first)
        else:
            is_first, pairs = channels < NUM_PAIRS, channels % NUM_PAIRS
            partners = (channels + NUM_PAIRS) % (2 * NUM_PAIRS)
            partner = _load_unpacked(query_rows[:, None] + partners[None, :], mask)
        # Channels beyond the pairs turn by zero.
        rates = tl.load(turns + pairs, is_rotary, other=0)
        phases = ((distances.to(tl.int64)[:, None] * rates[None, :]) >> 32).to(tl.int32)
        sines = _sine(tl.where(is_first[None, :], phases, -phases))
        turned = query.to(tl.float32) * _sine(phases + _QUARTER_TURN) + partner.to(tl.float32) * sines
        query = turned.to(query.dtype)
    return query
