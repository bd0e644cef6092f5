"""Elementwise arithmetic, comparisons and logic."""

from functools import reduce

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT64, is_float
from vkinfer.onnx.ir.registry import NodeInfo, lowering
from vkinfer.onnx.lowerings.operands import check_choice, scalar, selector_for
from vkinfer.ops import Value
from vkinfer.ops.fractional_powers import fractional_power

UNARY = {
    "Abs": "absolute",
    "BitwiseNot": "not",
    "Neg": "negative",
    "Not": "not",
    "Sign": "sign",
} | {
    name: name.lower()
    for family in (
        ("Ceil", "Floor", "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Sigmoid"),
        ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
        ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    )
    for name in family
}

BINARY = {
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "And": "and",
    "Or": "or",
    "Xor": "xor",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
}

VARIADIC = {"Max": "maximum", "Min": "minimum"}

_GREATEST_FLOAT = float(np.finfo(FLOAT32).max)


@lowering(*UNARY)
def unary(x: Value, *, node: NodeInfo) -> Value:
    return ops.elementwise(UNARY[node.op_type], x)


@lowering(*BINARY, since=7)
def binary(a: Value, b: Value, *, node: NodeInfo) -> Value:
    return ops.elementwise(BINARY[node.op_type], a, b)


@lowering(*VARIADIC)
def variadic(first: Value, *others: Value, node: NodeInfo) -> Value:
    return reduce(lambda a, b: ops.elementwise(VARIADIC[node.op_type], a, b), others, first)


@lowering("Sum")
def total(first: Value, *others: Value) -> Value:
    if len(others) < 2:
        return sum(others, first)
    return ops.cast(sum(map(ops.widen, others), ops.widen(first)), first.dtype)


@lowering("Mean")
def mean(first: Value, *others: Value) -> Value:
    return ops.cast(sum(map(ops.widen, others), ops.widen(first)) / (1 + len(others)), first.dtype)


@lowering("Greater", since=7)
def greater(a: Value, b: Value) -> Value:
    return a > b


@lowering("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return a >= b


@lowering("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@lowering("Erf")
def erf(x: Value) -> Value:
    return ops.cast(ops.elementwise("erf", x if is_float(x.dtype) else ops.cast(x, FLOAT32)), x.dtype)


@lowering("IsNaN")
def is_nan(x: Value) -> Value:
    return ops.elementwise("isnan", ops.widen(x))


@lowering("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = ops.widen(x)
    found = ops.elementwise("isinf", x)
    if not detect_negative:
        found = found & (x > 0)
    if not detect_positive:
        found = found & (x < 0)
    return found


@lowering("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    check_choice("fmod", fmod, (0, 1))
    return ops.elementwise("fmod" if fmod else "remainder", a, b)


@lowering("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return ops.elementwise(f"shift_{direction.lower()}", x, amount)


@lowering("Pow", since=7)
def power(x: Value, exponent: Value) -> Value:
    if x.dtype == exponent.dtype:
        return ops.power(x, exponent)
    if is_float(x.dtype) and exponent.is_constant and exponent.size == 1 and exponent.numpy().item() == 2:
        # The base is not cast, so that the compiler still recognises the square in a decomposed norm.
        return ops.power(x, ops.cast(exponent, x.dtype))
    if is_float(x.dtype):
        return ops.cast(_float_power(ops.widen(x), exponent), x.dtype)
    if not is_float(exponent.dtype):
        return _whole_power(x, exponent)
    # Integer-valued exponents use integer arithmetic, since a float result that is slightly low would truncate wrongly.
    exponent = ops.widen(exponent)
    whole = ops.equal(ops.floor(exponent), exponent)
    exact = _whole_power(x, ops.clip(exponent, -(2.0**62), 2.0**62))
    if whole.is_constant and whole.numpy().all():
        return exact
    if exponent.dtype == FLOAT32:
        return ops.where(whole, exact, fractional_power(x, exponent))
    return ops.where(whole, exact, ops.cast(ops.power(ops.cast(x, exponent.dtype), exponent), x.dtype))


def _whole_power(x: Value, exponent: Value) -> Value:
    return ops.cast(ops.power(ops.cast(x, INT64), ops.cast(exponent, INT64)), x.dtype)


def _float_power(x: Value, exponent: Value) -> Value:
    rounded = ops.cast(exponent, x.dtype)
    result = ops.power(x, rounded)
    if is_float(exponent.dtype):
        return result
    # An odd exponent too large for the float rounds to an even one, which would lose a negative base's sign.
    lost = ~ops.equal(exponent & 1, 0) & ops.equal(rounded % 2, 0)
    return result if lost.is_constant and not lost.numpy().any() else ops.where(lost & (x < 0), -result, result)


@lowering("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(selector_for(a, condition), a, b)


@lowering("Clip")
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    low, high = (None if bound is None else ops.cast(ops.constant(bound), x.dtype) for bound in (min, max))
    return clip(x, low, high)


@lowering("Clip", since=6)
def clip_to_finite(x: Value, *, min: float = -_GREATEST_FLOAT, max: float = _GREATEST_FLOAT) -> Value:
    return clip_by_attributes(x, min=min, max=max)


@lowering("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if low is not None:
        x = ops.maximum(x, scalar(low, "min"))
    if high is not None:
        x = ops.minimum(x, scalar(high, "max"))
    return x
