"""Integers of 128 bits, for exact steps on the way to a result of 64. No device needs float64 for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkinfer.core.dtypes import FLOAT32, INT64, UINT64
from vkinfer.core.graph import Operand, Value, constant, elementwise
from vkinfer.ops.pointwise import cast, equal, floor, maximum, minimum, sqrt, where
from vkinfer.ops.reductions import reduce

_HALF = (1 << 32) - 1


def shift_left(x: Value, bits: Operand) -> Value:
    """Multiply by a power of two, and drop the bits that do not fit."""
    return elementwise("shift_left", x, bits)


def shift_right(x: Value, bits: Operand) -> Value:
    """Divide by a power of two, rounding down."""
    return elementwise("shift_right", x, bits)


def magnitude(x: Value) -> Value:
    """Return the absolute value as uint64, which holds that of the least int64 too."""
    return x if x.dtype == UINT64 else cast(abs(cast(x, INT64)), UINT64)


@dataclass(frozen=True)
class Long:
    """Two words of uint64. Like other integers it wraps, and so serves for two's complement too."""

    high: Value
    low: Value

    def __add__(self, other: "Long") -> "Long":
        low = self.low + other.low
        return Long(self.high + other.high + cast(low < self.low, UINT64), low)

    def __sub__(self, other: "Long") -> "Long":
        return Long(self.high - other.high - cast(self.low < other.low, UINT64), self.low - other.low)


def product(a: Value, b: Value) -> Long:
    """Multiply uint64 by uint64."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    first = a_high * b_low + shift_right(a_low * b_low, 32)
    second = a_low * b_high + (first & _HALF)
    return Long(a_high * b_high + shift_right(first, 32) + shift_right(second, 32), a * b)


def _halves(x: Value) -> tuple[Value, Value]:
    return shift_right(x, 32), x & _HALF


def scaled_sum(terms: Sequence[tuple[Value, float]]) -> Value:
    """Multiply integers by real factors, and add them up. The result is truncated once, and has the first's dtype."""
    dtype = terms[0][0].dtype
    total = Long(constant(0, UINT64), constant(0, UINT64))  # with the point between the words
    for x, factor in terms:
        whole, fraction = (constant(word % 2**64, UINT64) for word in divmod(int(factor * 2.0**64), 2**64))
        bits = cast(x, UINT64)
        part = product(bits, fraction)
        # A negative number's bits stand for 2**64 more than it is.
        total += Long(part.high + bits * whole - where(x < 0, fraction, 0), part.low)
    if dtype == UINT64:
        return total.high
    rounded_down = cast(total.high, INT64)
    return cast(rounded_down + cast((rounded_down < 0) & ~equal(total.low, 0), INT64), dtype)


def euclidean_norm(x: Value, axes: Sequence[int]) -> Value:
    """Return the root of the sum of squares along `axes`, which are kept, rounded down to uint64 or its greatest."""
    sizes = magnitude(x)
    squares = product(sizes, sizes)
    digits, carry = [], constant(0, UINT64)
    for digit in reversed([*_halves(squares.high), *_halves(squares.low)]):
        carry, rest = _halves(reduce("add", digit, axes, keepdims=True) + carry)
        digits.append(rest)
    total = Long(shift_left(digits[3], 32) | digits[2], shift_left(digits[1], 32) | digits[0])
    return where(carry > 0, 2**64 - 1, square_root(total, 8 * x.dtype.itemsize))


def square_root(x: Long, bits: int) -> Value:
    """Return the root, rounded down. It is exact if it has at most `bits` bits."""
    estimate = sqrt(cast(x.high, FLOAT32) + cast(x.low, FLOAT32) * 2.0**-64) * 2.0**32
    root = cast(minimum(floor(estimate + 0.5), 2.0**64 - 2.0**40), UINT64)
    # The estimate has 20 good bits, and each of Newton's steps adds as many.
    for _ in range(bits // 20):
        step = _signed_float(x - product(root, root)) / maximum(estimate * 2, 1)
        root = root + cast(cast(floor(step + 0.5), INT64), UINT64)
    return root - shift_right((x - product(root, root)).high, 63)


def _signed_float(x: Long) -> Value:
    high, low = cast(x.high + shift_right(x.low, 63), INT64), cast(x.low, INT64)
    return cast(high, FLOAT32) * 2.0**64 + cast(low, FLOAT32)
