"""128-bit integer arithmetic, for exact intermediate results on 64-bit operands. It needs no float64."""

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
    """Return the absolute value as uint64, which can represent it even for the most negative int64."""
    return x if x.dtype == UINT64 else cast(abs(cast(x, INT64)), UINT64)


@dataclass(frozen=True)
class Long:
    """A 128-bit integer as two uint64 words. Arithmetic wraps, so it also works for two's complement."""

    high: Value
    low: Value

    def __add__(self, other: "Long") -> "Long":
        low = self.low + other.low
        return Long(self.high + other.high + cast(low < self.low, UINT64), low)

    def __sub__(self, other: "Long") -> "Long":
        return Long(self.high - other.high - cast(self.low < other.low, UINT64), self.low - other.low)


def product(a: Value, b: Value) -> Long:
    """Return the full 128-bit product of two uint64."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    first = a_high * b_low + shift_right(a_low * b_low, 32)
    second = a_low * b_high + (first & _HALF)
    return Long(a_high * b_high + shift_right(first, 32) + shift_right(second, 32), a * b)


def _halves(x: Value) -> tuple[Value, Value]:
    return shift_right(x, 32), x & _HALF


def scaled_sum(terms: Sequence[tuple[Value, float]]) -> Value:
    """Multiply integers by real factors and add them up. The sum is truncated once, to the first term's dtype."""
    dtype = terms[0][0].dtype
    total = Long(constant(0, UINT64), constant(0, UINT64))  # fixed point: `low` is the fraction
    for x, factor in terms:
        whole, fraction = (constant(word % 2**64, UINT64) for word in divmod(int(factor * 2.0**64), 2**64))
        bits = cast(x, UINT64)
        part = product(bits, fraction)
        # A negative x becomes x + 2**64 as uint64, so its product is too large by `fraction` in the high word.
        total += Long(part.high + bits * whole - where(x < 0, fraction, 0), part.low)
    if dtype == UINT64:
        return total.high
    rounded_down = cast(total.high, INT64)
    return cast(rounded_down + cast((rounded_down < 0) & ~equal(total.low, 0), INT64), dtype)


def euclidean_norm(x: Value, axes: Sequence[int]) -> Value:
    """Return the L2 norm along `axes`, which keep size one, as uint64. It is rounded down, and saturates."""
    sizes = magnitude(x)
    squares = product(sizes, sizes)
    digits, carry = [], constant(0, UINT64)
    for digit in reversed([*_halves(squares.high), *_halves(squares.low)]):
        carry, rest = _halves(reduce("add", digit, axes, keepdims=True) + carry)
        digits.append(rest)
    total = Long(shift_left(digits[3], 32) | digits[2], shift_left(digits[1], 32) | digits[0])
    return where(carry > 0, 2**64 - 1, square_root(total, 8 * x.dtype.itemsize))


def square_root(x: Long, bits: int) -> Value:
    """Return the square root, rounded down. It is exact if it has at most `bits` bits."""
    estimate = sqrt(cast(x.high, FLOAT32) + cast(x.low, FLOAT32) * 2.0**-64) * 2.0**32
    root = cast(minimum(floor(estimate + 0.5), 2.0**64 - 2.0**40), UINT64)
    # The estimate has 20 correct bits, and each Newton iteration adds as many.
    for _ in range(bits // 20):
        step = _signed_float(x - product(root, root)) / maximum(estimate * 2, 1)
        root = root + cast(cast(floor(step + 0.5), INT64), UINT64)
    return root - shift_right((x - product(root, root)).high, 63)


def _signed_float(x: Long) -> Value:
    high, low = cast(x.high + shift_right(x.low, 63), INT64), cast(x.low, INT64)
    return cast(high, FLOAT32) * 2.0**64 + cast(low, FLOAT32)
