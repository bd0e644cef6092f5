"""Matches the quantise and dequantise (QDQ) pairs of a model, so that matmuls and lookups read the 8-bit values.

`quantized.py` applies these rewrites.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vkinfer import ops
from vkinfer.compiler.rewrites.rebuild import RewriteRule
from vkinfer.core.dtypes import FLOAT32, UINT8, extremes
from vkinfer.core.graph import Value, apply
from vkinfer.core.shapes import same_shape
from vkinfer.ops.convolution import Conv
from vkinfer.ops.indexing import Take
from vkinfer.ops.matching import applies, is_map, number, under_views, viewed, with_number
from vkinfer.ops.quantized import QUANTIZED_DTYPES, integer_conv, integer_matmul
from vkinfer.ops.views import Reshape, Transpose

MAX_K = (1 << 31) // 255**2
"""The largest K for which a sum of products of 8-bit values cannot overflow int32."""


class Dequantized(NamedTuple):
    """`(quantized - zero) * scale`. The last two are constants: scalars, or of the same rank as `quantized`."""

    quantized: Value
    zero: Value
    scale: Value

    def varies_only_along(self, axis: int | None) -> bool:
        """Tell whether the zero point and the scale are the same along all other axes. With None, along all axes."""
        return all(not x.rank or (axis is not None and x.size == x.shape[axis]) for x in (self.zero, self.scale))


def _through_views(parameter: Value, rank: int, views: Sequence[Value]) -> Value | None:
    """Apply `views` to a scale or a zero point. Return None if it is per-axis and a view is not a transpose."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    parameter = ops.reshape(parameter, (1,) * (rank - parameter.rank) + parameter.shape)
    for view in views:
        if not isinstance(view.op, Transpose):
            return None
        parameter = ops.transpose(parameter, view.op.order)
    return parameter


def _dequantized(value: Value) -> Dequantized | None:
    """Match the dequantisation of 8-bit values, per tensor or per axis, under any reshapes and transposes."""
    inner, views = under_views(value)
    if value.dtype != FLOAT32 or not applies(inner, "multiply"):
        return None
    centred, scale = inner.inputs
    cast, zero = centred.inputs if applies(centred, "subtract") else (centred, ops.constant(0, FLOAT32))
    if not (applies(cast, "cast") and zero.is_constant and scale.is_constant and same_shape(cast.shape, inner.shape)):
        return None
    quantized = cast.inputs[0]
    if quantized.dtype not in QUANTIZED_DTYPES or any(x.size > max(x.shape, default=1) for x in (zero, scale)):
        return None
    if (zero.numpy() != zero.numpy().clip(*extremes(quantized.dtype)).round()).any():
        return None
    own_zero, own_scale = (_through_views(x, quantized.rank, views) for x in (ops.cast(zero, quantized.dtype), scale))
    return None if own_zero is None or own_scale is None else Dequantized(viewed(quantized, views), own_zero, own_scale)


def _can_merge(a: Value, b: Value) -> bool:
    """Tell whether the product of two constant scales is finite, and has lost no precision to underflow."""
    merged, limits = np.abs(a.numpy().astype(np.float64) * b.numpy()), np.finfo(FLOAT32)
    return bool(((merged == 0) | ((limits.smallest_normal <= merged) & (merged <= limits.max))).all())


def as_integer_matmul(value: Value) -> tuple[Value, Value] | None:
    """Return a `MatMul` or a `Conv` of dequantised operands as int32 sums, and the scale to multiply them by."""
    x = _dequantized(value.inputs[0])
    weights = _dequantized(value.inputs[1]) if x and x.varies_only_along(None) else None
    if x is None or weights is None:
        return None
    shape = weights.quantized.shape
    axis, k = (0, math.prod(shape[1:])) if isinstance(value.op, Conv) else (-1, shape[-2])
    if not weights.varies_only_along(axis) or k > MAX_K or not _can_merge(x.scale, weights.scale):
        return None
    scale = x.scale * ops.reshape(weights.scale, (-1,))
    if not isinstance(value.op, Conv):
        return integer_matmul(x.quantized, x.zero, weights.quantized, weights.zero), scale
    pixels, filters, zeros = (
        ops.move_axis(v, -1, 1) if v.rank else v for v in (x.quantized, weights.quantized, weights.zero)
    )
    return ops.move_axis(integer_conv(pixels, x.zero, filters, zeros, value.op.window, value.op.groups), 1, -1), scale


def dequantize_after_take(value: Value) -> Value | None:
    """Rewrite a lookup in a dequantised constant table so that only the rows that it takes are dequantised."""
    assert isinstance(value.op, Take)
    table, indices = value.inputs
    found = _dequantized(table) if table.is_constant else None
    if found is None or not (found.varies_only_along(value.op.axis) or found.varies_only_along(-1)):
        return None
    axis = value.op.axis

    def rows(x: Value) -> Value:
        if x.rank and x.shape[axis] > 1:
            return ops.take(x, indices, axis)
        return ops.reshape(x, x.shape[axis + 1 :])

    quantized = apply(value.op, (found.quantized, indices), found.quantized.dtype, value.shape)
    return (ops.cast(quantized, FLOAT32) - rows(ops.cast(found.zero, FLOAT32))) * rows(found.scale)


def _quantization(quantized: Value) -> tuple[Value, float, float] | None:
    """Match quantisation with one constant scale and zero point. Return the input, the scale and the zero point."""
    if quantized.dtype not in QUANTIZED_DTYPES or not is_map(quantized, "cast"):
        return None
    signed, shift = with_number(quantized.inputs[0], "add") or (quantized.inputs[0], 0.0)
    if not is_map(signed, "quantize") or shift != (128 if quantized.dtype == UINT8 else 0):
        return None
    x, scale, zero = signed.inputs[0], *map(number, signed.inputs[1:])
    if scale is None or zero is None or not same_shape(x.shape, quantized.shape):
        return None
    return x, scale, zero + shift


def cancel_requantization(value: Value) -> Value | None:
    """Match `quantize(dequantize(q))` with equal scales and zero points, as around a transpose, and return `q`."""
    matched = _quantization(value)
    found = _dequantized(matched[0]) if matched else None
    if not matched or not found or found.quantized.dtype != value.dtype or not 1e-30 < matched[1] < 1e30:
        return None
    return found.quantized if (number(found.scale), number(found.zero)) == matched[1:] else None


def round_trip_rule(roots: Sequence[Value], order: Sequence[Value]) -> RewriteRule:
    """Return a rule that turns `dequantize(quantize(x))` into the elementwise function "snap" (fake quantisation).

    It applies only where nothing else reads the quantised values.
    """
    readers = [x for x in order if not (is_map(x, "cast") or isinstance(x.op, (Reshape, Transpose)))]
    needed = {under_views(x)[0] for x in (*roots, *(x for reader in readers for x in reader.inputs))}

    def rule(value: Value, old: Value) -> Value | None:
        before = _dequantized(old) if is_map(old, "multiply") else None
        found = _dequantized(value) if before and under_views(before.quantized)[0] not in needed else None
        if found is None:
            return None
        quantized, views = under_views(found.quantized)
        if (matched := _quantization(quantized)) is None:
            return None
        x, scale, zero = matched
        if zero != number(found.zero) or scale not in (1, number(found.scale)):
            return None
        snapped = viewed(ops.elementwise("snap", x, scale, zero - 128 * (quantized.dtype == UINT8)), views)
        return snapped * found.scale if scale == 1 else snapped

    return rule
