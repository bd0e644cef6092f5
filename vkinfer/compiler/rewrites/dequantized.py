"""Lets products and lookups take the 8-bit codes that a model dequantises for them, as the QDQ format does."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vkinfer import ops
from vkinfer.compiler.rewrites.matching import applies, is_map, number, under_views, viewed, with_number
from vkinfer.compiler.rewrites.rebuild import RewriteRule
from vkinfer.core.dtypes import FLOAT32, UINT8, extremes
from vkinfer.core.graph import Value, apply
from vkinfer.core.shapes import same_shape
from vkinfer.ops.convolution import Conv
from vkinfer.ops.indexing import Take
from vkinfer.ops.quantized import CODES, integer_conv, integer_matmul
from vkinfer.ops.views import Reshape, Transpose

DEEPEST = (1 << 31) // 255**2
"""No sum of this many products overflows int32."""


class Dequantized(NamedTuple):
    """`(codes - zero) * scale`. The last two are constants, with no axes or with as many as the codes."""

    codes: Value
    zero: Value
    scale: Value

    def is_symbolic_only_along(self, axis: int | None) -> bool:
        """Tell whether the zero point and the scale are the same along all other axes."""
        return all(not x.rank or (axis is not None and x.size == x.shape[axis]) for x in (self.zero, self.scale))


def _carried(parameter: Value, rank: int, views: Sequence[Value]) -> Value | None:
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    parameter = ops.reshape(parameter, (1,) * (rank - parameter.rank) + parameter.shape)
    for view in views:
        if not isinstance(view.op, Transpose):
            return None
        parameter = ops.transpose(parameter, view.op.order)
    return parameter


def _dequantized(value: Value) -> Dequantized | None:
    inner, views = under_views(value)
    if value.dtype != FLOAT32 or not applies(inner, "multiply"):
        return None
    steps, scale = inner.inputs
    wide, zero = steps.inputs if applies(steps, "subtract") else (steps, ops.constant(0, FLOAT32))
    if not (applies(wide, "cast") and zero.is_constant and scale.is_constant and same_shape(wide.shape, inner.shape)):
        return None
    codes = wide.inputs[0]
    if codes.dtype not in CODES or any(x.size > max(x.shape, default=1) for x in (zero, scale)):
        return None
    if (zero.numpy() != zero.numpy().clip(*extremes(codes.dtype)).round()).any():
        return None
    own_zero, own_scale = (_carried(x, codes.rank, views) for x in (ops.cast(zero, codes.dtype), scale))
    return None if own_zero is None or own_scale is None else Dequantized(viewed(codes, views), own_zero, own_scale)


def _can_merge(a: Value, b: Value) -> bool:
    """Tell whether the product of two constant scales is finite, and has lost no precision to underflow."""
    merged, limits = np.abs(a.numpy().astype(np.float64) * b.numpy()), np.finfo(FLOAT32)
    return bool(((merged == 0) | ((limits.smallest_normal <= merged) & (merged <= limits.max))).all())


def product_of_codes(value: Value) -> tuple[Value, Value] | None:
    """Return the integer sums behind a `MatMul` or a `Conv` of dequantised operands, and their scale."""
    x = _dequantized(value.inputs[0])
    weights = _dequantized(value.inputs[1]) if x and x.is_symbolic_only_along(None) else None
    if x is None or weights is None:
        return None
    shape = weights.codes.shape
    axis, depth = (0, math.prod(shape[1:])) if isinstance(value.op, Conv) else (-1, shape[-2])
    if not weights.is_symbolic_only_along(axis) or depth > DEEPEST or not _can_merge(x.scale, weights.scale):
        return None
    scale = x.scale * ops.reshape(weights.scale, (-1,))
    if not isinstance(value.op, Conv):
        return integer_matmul(x.codes, x.zero, weights.codes, weights.zero), scale
    pixels, filters, zeros = (ops.move_axis(v, -1, 1) if v.rank else v for v in (x.codes, weights.codes, weights.zero))
    return ops.move_axis(integer_conv(pixels, x.zero, filters, zeros, value.op.window, value.op.groups), 1, -1), scale


def taken_codes(value: Value) -> Value | None:
    """Dequantise the rows that are taken from a constant table, and not the table."""
    assert isinstance(value.op, Take)
    table, indices = value.inputs
    found = _dequantized(table) if table.is_constant else None
    if found is None or not (found.is_symbolic_only_along(value.op.axis) or found.is_symbolic_only_along(-1)):
        return None
    axis = value.op.axis

    def rows(x: Value) -> Value:
        if x.rank and x.shape[axis] > 1:
            return ops.take(x, indices, axis)
        return ops.reshape(x, x.shape[axis + 1 :])

    codes = apply(value.op, (found.codes, indices), found.codes.dtype, value.shape)
    return (ops.cast(codes, FLOAT32) - rows(ops.cast(found.zero, FLOAT32))) * rows(found.scale)


def _quantized(codes: Value) -> tuple[Value, float, float] | None:
    """Match `to_codes` with a constant scale and zero point for the whole tensor, and return its operands."""
    if codes.dtype not in CODES or not is_map(codes, "cast"):
        return None
    signed, shift = with_number(codes.inputs[0], "add") or (codes.inputs[0], 0.0)
    if not is_map(signed, "quantize") or shift != (128 if codes.dtype == UINT8 else 0):
        return None
    x, scale, zero = signed.inputs[0], *map(number, signed.inputs[1:])
    return None if scale is None or zero is None or not same_shape(x.shape, codes.shape) else (x, scale, zero + shift)


def same_codes(value: Value) -> Value | None:
    """Return the codes that `value` restores by quantising them as they were dequantised, as around a transpose."""
    made = _quantized(value)
    found = _dequantized(made[0]) if made else None
    if not made or not found or found.codes.dtype != value.dtype or not 1e-30 < made[1] < 1e30:
        return None
    return found.codes if (number(found.scale), number(found.zero)) == made[1:] else None


def round_trip_rule(roots: Sequence[Value], order: Sequence[Value]) -> RewriteRule:
    """Return a rule that skips the codes between quantising and dequantising, if nothing else needs them."""
    readers = [x for x in order if not (is_map(x, "cast") or isinstance(x.op, (Reshape, Transpose)))]
    needed = {under_views(x)[0] for x in (*roots, *(x for reader in readers for x in reader.inputs))}

    def rule(value: Value, old: Value) -> Value | None:
        before = _dequantized(old) if is_map(old, "multiply") else None
        found = _dequantized(value) if before and under_views(before.codes)[0] not in needed else None
        if found is None:
            return None
        codes, views = under_views(found.codes)
        if (made := _quantized(codes)) is None:
            return None
        x, scale, zero = made
        if zero != number(found.zero) or scale not in (1, number(found.scale)):
            return None
        snapped = viewed(ops.elementwise("snap", x, scale, zero - 128 * (codes.dtype == UINT8)), views)
        return snapped * found.scale if scale == 1 else snapped

    return rule
