"""Every elementwise function of integers and booleans, against Python's unbounded integers."""

import operator

import numpy as np
import pytest

from tests.support.numbers import all_pairs, assert_identical, run
from vkinfer import ops
from vkinfer.core.dtypes import BOOL, extremes
from vkinfer.core.elementwise import PREDICATES
from vkinfer.core.errors import UnsupportedError


def divide(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


DEFINITIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": divide,
    "fmod": lambda a, b: a - b * divide(a, b) if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "power": lambda a, b: pow(a, b, 1 << 64) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0,
    "minimum": min,
    "maximum": max,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shift_right": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "negative": operator.neg,
    "absolute": abs,
    "sign": lambda a: (a > 0) - (a < 0),
    "not": operator.invert,
    "round": lambda a: a,
}
UNARY = {"negative", "absolute", "sign", "not", "round"}

# All types share their code, so most are tried only with the functions that depend on width and sign.
CASES = [(dtype, function) for dtype in ("int64", "int32") for function in DEFINITIONS] + [
    (dtype, function)
    for dtype in ("uint64", "uint32", "int16", "uint16", "int8", "uint8", "int4", "uint2")
    for function in ("multiply", "divide", "less", "shift_right")
]


def operands(dtype):
    least, greatest = extremes(dtype)
    rng = np.random.default_rng(0)
    edges = [sign * (1 << n) + step for n in (0, 2, 5, 6, 31, 32, 53, 63) for sign in (1, -1) for step in (-1, 0, 1)]
    drawn = [int(rng.integers(-(1 << 63), 1 << 63)) >> shift for shift in range(64)]
    return sorted({least, greatest, *(wrapped(n, dtype) for n in edges + drawn)})


def wrapped(number, dtype):
    least, greatest = extremes(dtype)
    return (number - least) % (greatest - least + 1) + least


@pytest.mark.parametrize(("name", "function"), CASES)
def test_functions_are_exact_and_wrap(device, name, function):
    dtype = np.dtype(name)
    numbers = np.array(operands(dtype), object)
    given = [numbers] if function in UNARY else all_pairs(numbers, numbers)
    results = list(map(DEFINITIONS[function], *given))
    expected = np.array(results) if function in PREDICATES else np.array([wrapped(n, dtype) for n in results], dtype)
    arrays = [np.array(column.tolist(), dtype) for column in given]
    assert_identical(run(device, lambda *values: ops.elementwise(function, *values), *arrays), expected, *arrays)
    assert_identical(ops.elementwise(function, *map(ops.constant, arrays)).numpy(), expected, *arrays)


def test_booleans_mix_with_integers(device):
    a, b = all_pairs(np.array([False, True]), np.array([-(1 << 32), 0, 1 << 32]))
    actual = run(device, lambda a, b: ~(a ^ ops.cast(b, BOOL)) | (b < 0), a, b)
    assert_identical(actual, ~(a ^ (b != 0)) | (b < 0), a, b)


@pytest.mark.parametrize(("function", "dtype"), [("sqrt", "int32"), ("log", "uint8"), ("not", "float32")])
def test_a_function_of_the_wrong_kind_of_number_is_refused(device, function, dtype):
    with pytest.raises(UnsupportedError, match=f"{function} is not defined for {dtype}"):
        run(device, lambda x: ops.elementwise(function, x), np.ones(3, dtype))
