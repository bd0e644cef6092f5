"""Small questions about a value, from which the passes build their patterns."""

from collections.abc import Sequence

from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.elementwise import Map
from vkinfer.core.graph import Value
from vkinfer.ops.views import Reshape, Transpose


def is_map(value: Value, function: str) -> bool:
    """Tell whether `value` is computed by one elementwise function."""
    return isinstance(value.op, Map) and value.op.function == function and not value.is_constant


def applies(value: Value, function: str) -> bool:
    """Unlike `is_map`, this also sees into constants."""
    return isinstance(value.op, Map) and value.op.function == function


def number(value: Value) -> float | None:
    """Return the contents of a constant that has one element."""
    return float(value.numpy().item()) if value.is_constant and value.size == 1 else None


def with_number(value: Value, function: str) -> tuple[Value, float] | None:
    """Match `x <function> number`, or for "add" and "multiply" the reverse too, where the number adds no axes."""
    if is_map(value, function):
        a, b = value.inputs
        for x, other in [(a, b), (b, a)] if function in ("add", "multiply") else [(a, b)]:
            if x.shape == value.shape and (known := number(other)) is not None:
                return x, known
    return None


def without_factor(value: Value) -> tuple[Value, float]:
    """Return `x` and `f`, where `value` is `x * f` by any number of products and quotients with numbers."""
    factor = 1.0
    while True:
        if not isinstance(value.op, Map):
            return value, factor
        if product := with_number(value, "multiply"):
            value, factor = product[0], factor * product[1]
        elif (quotient := with_number(value, "divide")) and quotient[1]:
            value, factor = quotient[0], factor / quotient[1]
        else:
            return value, factor


def without_float_casts(value: Value) -> Value:
    """Look through casts between floats, as around a softmax that a float16 model computes in float32."""
    while is_map(value, "cast") and {value.dtype, value.inputs[0].dtype} <= SINGLE_OR_LESS:
        value = value.inputs[0]
    return value


def under_views(value: Value) -> tuple[Value, list[Value]]:
    """Return what lies under reshapes and transposes, and those, innermost first."""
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
