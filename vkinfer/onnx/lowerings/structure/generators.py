"""Operators that make a tensor from positions: fills, ranges, diagonals and triangles."""

import math
from typing import Any

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32, INT64, is_float
from vkinfer.core.errors import InputError, UnsupportedError
from vkinfer.core.shape_tensor import ShapeTensor
from vkinfer.core.shapes import MAX_ELEMENTS, ceil_div
from vkinfer.core.symbolic import hint
from vkinfer.onnx.ir.dtypes import from_onnx
from vkinfer.onnx.ir.registry import Host, lowering
from vkinfer.onnx.lowerings.operands import blank, integers, scalar, selector_for
from vkinfer.ops import Value
from vkinfer.ops.checks import check_min_rank, check_rank


@lowering("ConstantOfShape")
def constant_of_shape(shape: Host, *, value: Value | None = None) -> Value:
    fill = blank(FLOAT32) if value is None else scalar(value, "value")
    return ops.broadcast_to(fill, integers(shape, "shape"))


@lowering("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    working = INT64 if not is_float(dtype) else from_onnx(stash_type) if dtype.itemsize < 4 else dtype
    start = ops.cast(scalar(start, "start"), working)
    limit = ops.cast(scalar(limit, "limit"), working)
    delta = ops.cast(scalar(delta, "delta"), working)
    # Only the span and the step are read back, not the start. So one plan serves a range that moves, as in decoding.
    from_zero = start.data is not None and start.data == 0
    span = _wide_span(start, limit) if dtype == INT64 and not from_zero else (limit - start).numpy().item()
    step = delta.numpy().item()
    if step == 0 or math.isnan(hint(span) / hint(step)):
        raise InputError(f"a range cannot cover a span of {span} in steps of {step}")
    if hint(span) / hint(step) > MAX_ELEMENTS:
        raise UnsupportedError(f"a span of {span} in steps of {step} is past the limit of {MAX_ELEMENTS} elements")
    count = math.ceil(max(span / step, 0)) if is_float(dtype) else max(ceil_div(span, step), 0)
    steps = ops.positions([count], 0, working)
    steps = steps if step == 1 else steps * step
    return ops.cast(steps if from_zero else start + steps, dtype)


def _wide_span(start: Value, limit: Value) -> Any:
    """Read the difference of two int64, which may need 65 bits."""
    if all(x.is_constant or isinstance(x.op, ShapeTensor) for x in (start, limit)):
        return limit.numpy().item() - start.numpy().item()
    wrapped, negative = ops.stack([limit - start, ops.cast(limit < start, INT64)]).numpy().tolist()
    return wrapped % 2**64 - negative * 2**64


def _diagonals(x: Value) -> Value:
    """Number the diagonals of the last two axes: zero is the main one, and those above it are positive."""
    return ops.positions(x.shape[-2:], 1) - ops.positions(x.shape[-2:], 0)


@lowering("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    check_rank(x, "input", 2)
    offset = min(max(k, -x.shape[0]), x.shape[1])
    return ops.cast(ops.equal(_diagonals(x), offset), x.dtype if dtype is None else from_onnx(dtype))


@lowering("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    check_min_rank(x, "input", 2)
    offset = blank(INT32) if k is None else ops.cast(ops.clip(scalar(k, "k"), -x.shape[-2], x.shape[-1]), INT32)
    offset = selector_for(x, offset)
    return ops.where(_diagonals(x) >= offset if upper else _diagonals(x) <= offset, x, blank(x.dtype))
