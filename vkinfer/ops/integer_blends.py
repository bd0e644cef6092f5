"""Interpolation of integer tensors. Integers of 32 and 64 bits use fixed point, because float32 would round them."""

from collections.abc import Mapping

from vkinfer.core.dtypes import FLOAT32, INT32, INT64, UINT64, extremes
from vkinfer.core.graph import Value, elementwise
from vkinfer.ops.creation import full, positions
from vkinfer.ops.gathering import weighted_gather
from vkinfer.ops.interpolation import Taps
from vkinfer.ops.long_integers import shift_right
from vkinfer.ops.pointwise import cast, clip, equal, floor, where
from vkinfer.ops.reductions import arg_extreme, reduce

_WEIGHT_BITS = 30
_ONE = 1 << _WEIGHT_BITS
_NUDGE = 1e-4
"""The tolerance when truncating. Without it, inexact weights could turn an integer result n into n - 1."""


def blend_integers(x: Value, taps: Mapping[int, Taps], *, truncate: bool) -> Value:
    """Blend each axis by its taps, whose weights sum to one. Results are truncated or rounded, and saturate."""
    least, greatest = extremes(x.dtype)
    rough = cast(x, FLOAT32)
    for axis, along in taps.items():
        rough = weighted_gather(rough, along.indices, along.weights, axis)
    if x.dtype.itemsize < 4:
        rough = rough + elementwise("sign", rough) * _NUDGE if truncate else elementwise("round", rough)
        return cast(clip(rough, least, greatest), x.dtype)

    whole, fraction = x if x.dtype == UINT64 else cast(x, INT64), full(x.shape, 0, FLOAT32)
    for axis, along in taps.items():
        whole, fraction = _blend_parts(whole, fraction, along, axis)
    if truncate:
        up = where(whole < 0, fraction > _NUDGE, fraction >= 1 - _NUDGE)
    else:
        up = (fraction > 0.5) | (equal(fraction, 0.5) & equal(whole & 1, 1))
    whole = whole + cast(up, whole.dtype)
    if x.dtype.itemsize == 4:
        return cast(clip(whole, least, greatest), x.dtype)
    lost = rough - cast(whole, FLOAT32)  # about 2**64, where a cubic filter overshoots and the result has wrapped
    return where(lost > 2.0**63, greatest, where(lost < -(2.0**63), least, whole))


def _blend_parts(whole: Value, fraction: Value, taps: Taps, axis: int) -> tuple[Value, Value]:
    """Blend numbers that are given as an integer and a fraction below one, by weights in fixed point."""
    weights = cast(elementwise("round", taps.weights * _ONE), INT64)
    # The greatest weight absorbs the rounding errors. The weights then sum to one, so a constant area is unchanged.
    greatest = cast(arg_extreme("maximum", weights, -1, keepdims=True), INT32)
    missing = _ONE - reduce("add", weights, [-1], keepdims=True)
    weights = weights + where(equal(positions(weights.shape, -1), greatest), missing, 0)
    high = weighted_gather(shift_right(whole, _WEIGHT_BITS), taps.indices, weights, axis)
    low = weighted_gather(cast(whole & _ONE - 1, INT64), taps.indices, weights, axis)
    fraction = weighted_gather(fraction, taps.indices, taps.weights, axis) + cast(low & _ONE - 1, FLOAT32) * (1 / _ONE)
    carried = floor(fraction)
    return high + cast(shift_right(low, _WEIGHT_BITS) + cast(carried, INT64), whole.dtype), fraction - carried
