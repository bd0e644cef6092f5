"""Reductions along axes."""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT64, UINT64, extremes, is_float, is_integer
from vkinfer.core.shapes import normalize_axis
from vkinfer.onnx.ir.registry import Host, NodeInfo, lowering
from vkinfer.onnx.lowerings.operands import integers
from vkinfer.ops import Value
from vkinfer.ops.long_integers import euclidean_norm


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce("add", x, axes, keepdims=True)


def _widest(x: Value) -> Value:
    return x if x.dtype == UINT64 else ops.cast(x, INT64)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    if not is_integer(x.dtype):
        return ops.mean(x, axes, keepdims=True)
    if x.dtype.itemsize < INT64.itemsize:
        return ops.mean(_widest(x), axes, keepdims=True)
    # Quotients and remainders are summed separately, so that neither sum can overflow.
    count = math.prod(x.shape[axis] for axis in axes)
    quotients = x / count
    remainders = _sum(x - quotients * count, axes)
    carried = remainders / count
    whole, rest = _sum(quotients, axes) + carried, remainders - carried * count
    return whole + ops.cast((whole < 0) & (rest > 0), x.dtype) - ops.cast((whole > 0) & (rest < 0), x.dtype)


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    wide = ops.widen(x)
    return _sum(wide * wide, axes)


def _l2(x: Value, axes: Sequence[int]) -> Value:
    if is_float(x.dtype):
        return ops.sqrt(_sum_of_squares(x, axes))
    return ops.minimum(euclidean_norm(x, axes), extremes(x.dtype)[1])


@functools.cache
def _powers_of_e() -> list[int]:
    """The smallest integers whose logarithms reach 1, 2, 3..., as far as int64 holds them."""
    return [math.ceil(Decimal(exponent).exp(Context(prec=30))) for exponent in range(1, 44)]


def _log_sum(x: Value, axes: Sequence[int]) -> Value:
    if is_float(x.dtype):
        return ops.log(_sum(ops.widen(x), axes))
    total, rough = _sum(ops.cast(x, INT64), axes), _sum(ops.cast(x, FLOAT32), axes)
    reached = ops.unsqueeze(total, [-1]) >= ops.constant(_powers_of_e(), INT64)
    exact = ops.reduce("add", ops.cast(reached, FLOAT32), [-1])
    return ops.where((total > 0) & (abs(rough) < 2.0**63), exact, ops.log(rough))


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = ops.widen(x) if is_float(x.dtype) else _widest(x)
    maximum = ops.reduce("maximum", x, axes, keepdims=True)
    if is_float(x.dtype):
        maximum = ops.where(ops.elementwise("isinf", maximum), 0, maximum)  # inf - inf would be NaN
        return ops.log(_sum(ops.exp(x - maximum), axes)) + maximum
    # Only differences from the maximum become floats. Any that float32 would round are too large to add to the sum.
    excess = ops.log(ops.maximum(_sum(ops.exp(-ops.cast(ops.cast(maximum - x, UINT64), FLOAT32)), axes), 1))
    whole = maximum + ops.cast(excess, x.dtype)
    return whole + ops.cast((whole < 0) & (excess > ops.floor(excess)), x.dtype)


# Each keeps the reduced axes, and may return a wider dtype.
REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: ops.reduce("multiply", x, axes, keepdims=True),
    "ReduceMax": lambda x, axes: ops.reduce("maximum", x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: ops.reduce("minimum", x, axes, keepdims=True),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": _l2,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
}


@lowering(*REDUCTIONS)
def reduce(
    data: Value,
    axes_input: Host | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    node: NodeInfo,
) -> Value:
    # The axes moved from an attribute to an input in opset 13 for ReduceSum, and in opset 18 for the others.
    if axes_input is not None:
        axes = integers(axes_input, "axes")
    if not axes and not noop_with_empty_axes:
        axes = range(data.rank)
    axes = sorted({normalize_axis(axis, data.rank) for axis in axes})
    result = ops.cast(REDUCTIONS[node.op_type](data, axes), data.dtype)
    return result if keepdims else ops.squeeze(result, axes)


@lowering("ArgMax")
def arg_max(data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return ops.arg_extreme("maximum", data, axis, last=bool(select_last_index), keepdims=bool(keepdims))


@lowering("ArgMin")
def arg_min(data: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return ops.arg_extreme("minimum", data, axis, last=bool(select_last_index), keepdims=bool(keepdims))
