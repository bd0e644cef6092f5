"""Helpers for matching patterns in a graph, shared by the compiler's rewrites and those in kernel modules."""

import math
from collections.abc import Sequence

from vkinfer.core.dtypes import FLOAT32, SINGLE_OR_LESS, DType
from vkinfer.core.elementwise import Map
from vkinfer.core.graph import Value
from vkinfer.ops.views import Reshape, Transpose


def is_map(value: Value, function: str) -> bool:
    """Tell whether `value` is the result of the elementwise `function`, and is not a constant."""
    return isinstance(value.op, Map) and value.op.function == function and not value.is_constant


def applies(value: Value, function: str) -> bool:
    """Like `is_map`, but also true for a constant that is computed lazily."""
    return isinstance(value.op, Map) and value.op.function == function


def number(value: Value) -> float | None:
    """Return the contents of a constant that has one element, or None for any other value."""
    return float(value.numpy().item()) if value.is_constant and value.size == 1 else None


def with_number(value: Value, function: str) -> tuple[Value, float] | None:
    """Match `x <function> number`, and return `x` and the number.

    For "add" and "multiply" the number may also come first. The result must have the shape of `x`.
    """
    if is_map(value, function):
        a, b = value.inputs
        for x, other in [(a, b), (b, a)] if function in ("add", "multiply") else [(a, b)]:
            if x.shape == value.shape and (known := number(other)) is not None:
                return x, known
    return None


def without_factor(value: Value, limit: float = math.inf) -> tuple[Value, float]:
    """Return `x` and `f`, where `value` is `x * f` by any chain of multiplications and divisions by numbers.

    The search stops before the magnitude of `f` would pass `limit` or its reciprocal.
    """
    factor = 1.0
    while isinstance(value.op, Map):
        if product := with_number(value, "multiply"):
            inner, merged = product[0], factor * product[1]
        elif (quotient := with_number(value, "divide")) and quotient[1]:
            inner, merged = quotient[0], factor / quotient[1]
        else:
            break
        if not 1 / limit <= abs(merged) <= limit:
            break
        value, factor = inner, merged
    return value, factor


def without_casts(value: Value, rounding_to: DType = FLOAT32) -> Value:
    """Skip casts from 16-bit floats to float32, which are exact, and casts from floats to `rounding_to`."""
    while is_map(value, "cast") and {value.dtype, value.inputs[0].dtype} <= SINGLE_OR_LESS:
        if value.dtype not in (FLOAT32, rounding_to):
            break
        value = value.inputs[0]
    return value


def under_views(value: Value) -> tuple[Value, list[Value]]:
    """Skip reshapes and transposes. Return the value beneath them, and the skipped views, innermost first."""
    views: list[Value] = []
    while isinstance(value.op, (Reshape, Transpose)):
        views.insert(0, value)
        value = value.inputs[0]
    return value, views


def viewed(value: Value, views: Sequence[Value]) -> Value:
    """Apply the views that `under_views` found to another value."""
    for view in views:
        value = Value(value.dtype, view.shape, view.op, (value,))
    return value
