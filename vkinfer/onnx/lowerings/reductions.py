"""Reductions along axes."""

from collections.abc import Callable, Sequence

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT64, is_float, is_integer
from vkinfer.core.shapes import normalize_axis
from vkinfer.onnx.lowerings.operands import integers
from vkinfer.onnx.registry import Host, Node, lowering
from vkinfer.ops import Value


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce("add", x, axes, keepdims=True)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    narrow = is_integer(x.dtype) and x.dtype.itemsize < INT64.itemsize  # its sum may overflow, though its mean cannot
    return ops.mean(ops.cast(x, INT64) if narrow else x, axes, keepdims=True)


def _real(x: Value) -> Value:
    return ops.widen(x) if is_float(x.dtype) else ops.cast(x, FLOAT32)


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    wide = ops.widen(x)
    return _sum(wide * wide, axes)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = _real(x)
    peak = ops.reduce("maximum", x, axes, keepdims=True)
    peak = ops.where(ops.elementwise("isinf", peak), 0, peak)  # infinity less itself would be NaN
    return ops.log(_sum(ops.exp(x - peak), axes)) + peak


# Each keeps the reduced axes, and may answer in a wider dtype.
REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: ops.reduce("multiply", x, axes, keepdims=True),
    "ReduceMax": lambda x, axes: ops.reduce("maximum", x, axes, keepdims=True),
    "ReduceMin": lambda x, axes: ops.reduce("minimum", x, axes, keepdims=True),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: ops.sqrt(_sum_of_squares(_real(x), axes)),
    "ReduceSumSquare": _sum_of_squares,
    "ReduceLogSum": lambda x, axes: ops.log(_sum(_real(x), axes)),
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
    node: Node,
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
