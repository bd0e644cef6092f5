"""Operands that cover a dtype, and comparisons to the bit or to a few units in the last place."""

import ml_dtypes
import numpy as np
import pytest

from vkinfer.core.dtypes import is_float
from vkinfer.runtime import Engine, TracedFunction


def run(device, function, *arrays):
    """Return what a function of values gives on the device: an array, or a list if it returns a list."""

    def traced(values, _):
        result = function(*values)
        return (result, True) if isinstance(result, list) else ([result], False)

    outputs, several = TracedFunction(Engine(device), traced)(arrays)
    return outputs if several else outputs[0]


def skip_without_float64(device, dtype):
    if dtype == np.float64 and not device.traits.float64:
        pytest.skip("the device has no float64 arithmetic")


def bits(array):
    return array.view(f"u{array.itemsize}")


def convert(array, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(dtype)


def random_bits(dtype, count, seed=0):
    """Elements with every bit random: for floats that is all magnitudes, and NaN with payloads."""
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def all_bit_patterns(dtype):
    """Return every bit pattern of a dtype of at most 16 bits."""
    dtype = np.dtype(dtype)
    width = (ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)).bits
    return np.arange(1 << width).astype(f"u{dtype.itemsize}").view(dtype)


def with_neighbours(x):
    """Each float, the ones just below and above it, and the negatives of all three."""
    with np.errstate(all="ignore"):
        around = np.concatenate([x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf)])
    return np.concatenate([around, -around])


def all_pairs(a, b):
    return [grid.ravel() for grid in np.meshgrid(a, b)]


def assert_none(wrong, actual, expected, operands):
    shown = [
        f"{[operand[i] for operand in operands]}: got {actual[i]!r}, expected {expected[i]!r}"
        for i in np.flatnonzero(wrong)[:8]
    ]
    assert not shown, f"{wrong.sum()} of {wrong.size} differ:\n" + "\n".join(shown)


def assert_identical(actual, expected, *operands):
    """Compare bit for bit. Only NaN of more than one byte may differ, in sign and payload."""
    assert actual.dtype == expected.dtype
    wrong = bits(actual) != bits(expected)
    if is_float(actual.dtype) and actual.itemsize > 1:
        wrong &= ~(np.isnan(convert(actual, float)) & np.isnan(convert(expected, float)))
    assert_none(wrong, actual, expected, operands)


def assert_within_units(actual, exact, units, *operands):
    """Compare with a more precise result. Signs of zero count, but a subnormal may be flushed."""
    info, rounded = np.finfo(actual.dtype), convert(exact, actual.dtype)
    with np.errstate(all="ignore"):
        unit = np.spacing(np.minimum(np.abs(rounded), info.max * 0.75)).astype(exact.dtype)
        close = (np.abs(actual - exact) <= units * unit) | (actual == rounded)
        close |= (actual == 0) & (np.abs(exact) <= info.tiny)
    close &= np.signbit(actual) == np.signbit(rounded)
    assert_none(~np.where(np.isnan(exact), np.isnan(actual), close), actual, rounded, operands)
