"""Recognises layer norms and RMS norms that an exporter wrote out as arithmetic."""

import math

from vkinfer import ops
from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.symbolic import is_symbolic
from vkinfer.kernels.base.registry import pattern_rewrite
from vkinfer.kernels.base.task import Target
from vkinfer.ops.matching import is_map, number, with_number, without_factor
from vkinfer.ops.reductions import MAX_ROW_LENGTH, Reduce


def _mean(value: Value) -> tuple[Value, int] | None:
    """Match the mean of `x` along one axis that is kept with size 1. Return `x` and the axis."""
    # The mean of 16-bit floats is summed in float32, and then rounded.
    total, factor = without_factor(value.inputs[0] if is_map(value, "cast") else value)
    if isinstance(total.op, Reduce) and total.op.function == "add" and len(total.op.axes) == 1:
        x, axis = total.inputs[0], total.op.axes[0]
        if (
            x.dtype == value.dtype
            and not is_symbolic(x.shape[axis])
            and math.isclose(factor * x.shape[axis], 1, rel_tol=1e-6)
        ):
            return x, axis
    return None


def _quotient(value: Value) -> tuple[Value, Value] | None:
    """Match `a / b`, also written as `a * (1 / b)`."""
    if is_map(value, "divide"):
        return value.inputs[0], value.inputs[1]
    if is_map(value, "multiply"):
        for a, inverse in (value.inputs, value.inputs[::-1]):
            if is_map(inverse, "divide") and number(inverse.inputs[0]) == 1:
                return a, inverse.inputs[1]
    return None


@pattern_rewrite("divide", "multiply")
def recognise_norm(value: Value, _: Target) -> Value | None:
    """Rewrite `d / sqrt(mean(d * d) + epsilon)`, where `d` may be `x - mean(x)`."""
    quotient = _quotient(value)
    if quotient is None or value.dtype not in SINGLE_OR_LESS or not is_map(quotient[1], "sqrt"):
        return None
    deviation, root = quotient
    with_epsilon = with_number(root.inputs[0], "add")
    variance = _mean(with_epsilon[0]) if with_epsilon else None
    if with_epsilon is None or variance is None or deviation.shape != value.shape:
        return None
    squares, axis = variance
    if (
        not is_map(squares, "multiply")
        or squares.inputs != (deviation, deviation)
        or value.shape[axis] > MAX_ROW_LENGTH
    ):
        return None
    centred = is_map(deviation, "subtract") and _mean(deviation.inputs[1]) == (deviation.inputs[0], axis)
    rows = ops.move_axis(deviation.inputs[0] if centred else deviation, axis, -1)
    return ops.move_axis(ops.normalize(rows, -1, with_epsilon[1], center=centred), -1, axis)
