"""An integer to a fractional power, as 2 ** (exponent * log2(base)) in fixed point.

This is as accurate as float64, which not every device has. In the comments, Qn is a uint64 with n bits after the binary
point. The logarithm and the exponential each look up the first 8 bits of their operand, and sum a series for the rest.
"""

import functools
import math
from collections.abc import Iterable
from decimal import Context, Decimal, localcontext
from typing import NamedTuple

from vkinfer.core.dtypes import FLOAT32, UINT32, UINT64
from vkinfer.core.graph import Value, constant
from vkinfer.core.shapes import ceil_div
from vkinfer.ops.indexing import take
from vkinfer.ops.long_integers import product, shift_left, shift_right
from vkinfer.ops.pointwise import bitcast, cast, clip, equal, maximum, minimum, power, where

_ROWS = 256
_TERMS = 7
_SPARE_BITS = 10
"""The bits of a Q62 mantissa that float64 lacks. They are rounded off, or an integer result n could become n - 1."""


class _Tables(NamedTuple):
    """Look-up tables and series coefficients, all in Q63. The coefficients start with that of the highest power."""

    reciprocals: list[int]
    logarithms: list[int]
    logarithm_series: list[int]
    powers: list[int]
    power_series: list[int]


@functools.cache
def _tables() -> _Tables:
    def fixed(numbers: Iterable[Decimal]) -> list[int]:
        return [round(number * 2**63) for number in numbers]

    with localcontext(Context(prec=30)):
        ln2 = Decimal(2).ln()
        reciprocals = [ceil_div(_ROWS << 63, _ROWS + row) for row in range(_ROWS)]
        return _Tables(
            reciprocals,
            fixed((Decimal(2**63) / reciprocal).ln() / ln2 for reciprocal in reciprocals),
            fixed(1 / (ln2 * term) for term in range(_TERMS, 0, -1)),
            fixed((ln2 * row / _ROWS).exp() for row in range(_ROWS)),
            fixed(ln2**term / math.factorial(term) for term in reversed(range(_TERMS))),
        )


def _look_up(table: list[int], row: Value) -> Value:
    return take(constant(table, UINT64), cast(row & _ROWS - 1, UINT32))


def _log2(x: Value) -> tuple[Value, Value]:
    """Return the integer part of a positive uint64's logarithm, and the fractional part in Q63."""
    tables = _tables()
    whole = minimum(cast(shift_right(bitcast(cast(x, FLOAT32), UINT32), 23) - 127, UINT64), 63)
    whole = whole - cast(equal(shift_right(x, whole), 0), UINT64)  # The cast may have rounded up to a power of two.
    mantissa = shift_left(x, 63 - whole)
    row = shift_right(mantissa, 55)
    excess = shift_left(product(mantissa, _look_up(tables.reciprocals, row)).high, 2)  # Q64, without its leading one
    series = constant(tables.logarithm_series[0], UINT64)
    for coefficient in tables.logarithm_series[1:]:
        series = coefficient - product(excess, series).high
    return whole, _look_up(tables.logarithms, row) + product(excess, series).high


def _exp2(x: Value) -> Value:
    """Raise two to a power in Q58, and round down."""
    tables = _tables()
    whole, rest = shift_right(x, 58), shift_left(x & (1 << 50) - 1, 6)
    series = constant(tables.power_series[0], UINT64)
    for coefficient in tables.power_series[1:]:
        series = coefficient + product(rest, series).high
    mantissa = product(_look_up(tables.powers, shift_right(x, 50)), series).high  # Q62
    mantissa = shift_left(shift_right(mantissa + (1 << _SPARE_BITS - 1), _SPARE_BITS), _SPARE_BITS)
    return where(whole > 62, shift_left(mantissa, 1), shift_right(mantissa, 62 - minimum(whole, 62)))


def fractional_power(x: Value, exponent: Value) -> Value:
    """Raise integers to float32 powers, and truncate."""
    whole, fraction = _log2(cast(maximum(x, 1), UINT64))
    factor = cast(clip(exponent, 0, 64 - 2.0**-18) * 2.0**58, UINT64)
    exact = _exp2(whole * factor + shift_left(product(factor, fraction).high, 1))
    # In the remaining cases the result is zero, one, NaN or out of range, so float32 is accurate enough.
    rough = power(cast(x, FLOAT32), exponent)
    return where((x > 1) & (exponent > 0) & (rough < 2.0**64), cast(exact, x.dtype), cast(rough, x.dtype))
