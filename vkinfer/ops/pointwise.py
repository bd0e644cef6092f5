"""Elementwise operations that have no Python operator. Rarer ones are called by name with `elementwise`."""

import math

from vkinfer.core.dtypes import DType, accumulator, is_float
from vkinfer.core.elementwise import Map
from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import Operand, Value, apply, elementwise
from vkinfer.core.shapes import broadcast_shapes
from vkinfer.ops.views import broadcast_to


def cast(x: Value, dtype: DType) -> Value:
    """Convert as NumPy's `astype` does: floats round to nearest even or truncate to integers, and integers wrap."""
    return x if x.dtype == dtype else apply(Map("cast", dtype), [x], dtype, x.shape)


def widen(x: Value) -> Value:
    """Convert a narrow float to float32, for sums and other operations that need the range or the precision."""
    return cast(x, accumulator(x.dtype))


def bitcast(x: Value, dtype: DType) -> Value:
    """Read each element's bits as another type of the same size."""
    if x.dtype.itemsize != dtype.itemsize:
        raise ShapeError(f"cannot read the bits of {x.dtype} as {dtype}: their sizes differ")
    return x if x.dtype == dtype else apply(Map("bitcast", dtype), [x], dtype, x.shape)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """Take `a` where the condition holds and `b` elsewhere."""
    if condition.data is not None and isinstance(a, Value) and isinstance(b, Value) and a.dtype == b.dtype:
        chosen = a if condition.data.all() else None if condition.data.any() else b
        if chosen is not None:
            return broadcast_to(chosen, broadcast_shapes(condition.shape, a.shape, b.shape))
    return elementwise("where", condition, a, b)


def equal(a: Operand, b: Operand) -> Value:
    """Compare elements."""
    return elementwise("equal", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """Return the lesser of each pair, or NaN if either is NaN."""
    return elementwise("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """Return the greater of each pair, or NaN if either is NaN."""
    return elementwise("maximum", a, b)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    """Limit `x` to a range. Where `low` exceeds `high`, the result is `high`."""
    return minimum(maximum(x, low), high)


def power(x: Value, exponent: Operand) -> Value:
    """Raise `x` to a power. Squares and cubes become multiplications, which are faster and more accurate."""
    known = exponent
    if isinstance(exponent, Value) and exponent.data is not None and exponent.size == 1 and exponent.rank <= x.rank:
        known = float(exponent.data.reshape(()))
    if not isinstance(known, Value) and is_float(x.dtype) and known in (1, 2, 3):
        return x if known == 1 else x * x if known == 2 else x * x * x
    return elementwise("power", x, exponent)


def sqrt(x: Value) -> Value:
    """Return the square root."""
    return elementwise("sqrt", x)


def exp(x: Value) -> Value:
    """Return the exponential."""
    return elementwise("exp", x)


def log(x: Value) -> Value:
    """Return the natural logarithm."""
    return elementwise("log", x)


def floor(x: Value) -> Value:
    """Round down."""
    return elementwise("floor", x)


def tanh(x: Value) -> Value:
    """Return the hyperbolic tangent."""
    return elementwise("tanh", x)


def sigmoid(x: Value) -> Value:
    """Return the logistic function."""
    return elementwise("sigmoid", x)


def relu(x: Value) -> Value:
    """Replace negative elements by zero."""
    return maximum(x, 0)


def softplus(x: Value) -> Value:
    """Return `log(1 + exp(x))`. It selects with `where`, since a maximum would have the wrong gradient at zero."""
    negative = x < 0
    return where(negative, 0, x) + elementwise("log1p", exp(where(negative, x, -x)))


def tanh_of_softplus(x: Value) -> Value:
    """Return the gate of Mish without a logarithm."""
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2). From x = 20 on that is 1, even in float64.
    growth = exp(minimum(x, 20))
    n = growth * (growth + 2)
    return n / (n + 2)


def gelu(x: Value, *, approximate: bool = False) -> Value:
    """Return the Gaussian error linear unit, exactly or in its tanh form."""
    if approximate:
        scale = math.sqrt(2 / math.pi)
        return x * sigmoid(x * (x * x * (2 * scale * 0.044715) + 2 * scale))
    return x * 0.5 * (elementwise("erf", x * math.sqrt(0.5)) + 1)
