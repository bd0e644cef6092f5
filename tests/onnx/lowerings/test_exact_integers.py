"""Integers neither pass through float32 nor wrap on the way. Python's integers give the expected values."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from tests.support.operators import agrees, i64, integers, result
from vkinfer.onnx.reference import run_reference

WIDE = [np.int32, np.uint32, np.int64, np.uint64]


def of_all_lengths(dtype, columns):
    """Rows of numbers from one bit long up to the dtype's extremes."""
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    shifts = np.arange(info.bits, dtype=dtype).repeat(5)[:, None]
    rows = rng.integers(info.min, info.max, (len(shifts), columns), dtype) >> shifts
    edges = [[info.max] * columns, [info.min] * columns, [info.max] + [0] * (columns - 1), [0] * columns]
    return np.concatenate([rows, np.array(edges, dtype)])


def by_rows(run, op_type, x):
    return result(run, op_type, [x, i64(1)], constants=[1], keepdims=0).tolist()


@pytest.mark.parametrize("dtype", WIDE)
def test_reduce_l2(run, dtype):
    x = of_all_lengths(dtype, 3)
    x[::5, 1:] = 0  # Perfect squares are where a root that is a little short would show.
    x[1::5, 1:] = [1, 0]
    expected = [min(math.isqrt(sum(n * n for n in row)), np.iinfo(dtype).max) for row in x.tolist()]
    assert by_rows(run, "ReduceL2", x) == expected


@pytest.mark.parametrize("dtype", WIDE)
def test_reduce_mean(run, dtype):
    x = of_all_lengths(dtype, 7)
    assert by_rows(run, "ReduceMean", x) == [int(Fraction(sum(row), 7)) for row in x.tolist()]


def test_reduce_log_sum(run):
    x = np.array([[65659969, 0], [65659969, 1], [2**40 + 3, -(2**40)], [2**63 - 1, 2**63 - 1], [1, 0]])
    assert by_rows(run, "ReduceLogSum", x) == [17, 18, 1, 44, 0]


def test_reduce_log_sum_exp(run):
    x = np.array([[123456789, 0, 0], [2**62 + 1] * 3, [2**63 - 1, -(2**63), 0], [-5, -2, -9]])
    assert by_rows(run, "ReduceLogSumExp", x) == [123456789, 2**62 + 2, 2**63 - 1, -1]


def test_whole_powers(run):
    assert result(run, "Pow", [i64(3, -1, 1, 2), np.float32([39, 1e30, np.inf, -1])]).tolist() == [3**39, 1, 1, 0]
    assert result(run, "Pow", [np.int32([3, 0, -1]), i64(-(2**32), 2**32, 2**32 + 1)]).tolist() == [0, 0, -1]
    assert result(run, "Pow", [np.float32([-1, -1, -2]), i64(2**24 + 1, 2**40, 3)]).tolist() == [-1, 1, -8]


def test_fractional_powers(run):
    roots = integers(2, 2**26, 100).tolist()
    cases = [(root**2 - less, 0.5) for root in roots for less in (0, 1)]
    cases += [(root, float(np.float32(0.1 + index / 70))) for index, root in enumerate(roots)]
    cases += [(9, 15.5), (4, 30.5), (81, 0.25), (2**63 - 1, 0.25), (0, 0.5), (1, 99.5), (7, -0.5)]
    bases, exponents = zip(*cases, strict=True)
    expected = [int(round(Decimal(base) ** Decimal(exponent), 9 if base > 9 else 3)) for base, exponent in cases]
    assert result(run, "Pow", [i64(*bases), np.float32(exponents)]).tolist() == expected


@pytest.mark.parametrize("constants", [(), (0, 1, 2)])
@pytest.mark.parametrize(
    "bounds",
    [(-(2**62) - 5, 2**62 + 5, 2**61), (2**63 - 1, -(2**63), -(2**62)), (2**63 - 1, -(2**63), 1), (-5, 2**63 - 1, -1)],
)
def test_range(run, bounds, constants):
    assert result(run, "Range", list(map(np.int64, bounds)), constants=constants).tolist() == list(range(*bounds))


@pytest.mark.parametrize(("bias", "lambd"), [(0.0, 0.5), (1.5, 2.0), (-0.25, 2.0**24), (3.0, math.inf)])
def test_shrink(run, bias, lambd):
    x = [0, 1, 2, 3, -2, -3, 2**24, 2**24 + 1, 2**62 + 1, -(2**62) - 1]
    expected = [int(n + Fraction(bias) if n < -lambd else n - Fraction(bias) if n > lambd else 0) for n in x]
    assert result(run, "Shrink", [i64(*x)], bias=bias, lambd=lambd).tolist() == expected


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(("alpha", "beta"), [(0.125, 0.5), (-0.1, 3.0)])
def test_gemm_with_fractions(run, dtype, alpha, beta):
    a, b, c = (integers(-60000, 60000, *shape, dtype=dtype) for shape in ((5, 3), (3, 4), (4,)))
    exact = a.astype(object) @ b.astype(object) * Fraction(float(np.float32(alpha))) + c.astype(object) * Fraction(beta)
    assert result(run, "Gemm", [a, b, c], alpha=alpha, beta=beta).tolist() == [list(map(int, row)) for row in exact]


@pytest.mark.parametrize("dtype", WIDE)
def test_linear_resize(run, dtype):
    x = of_all_lengths(dtype, 2)
    y = result(run, "Resize", [x, None, np.float32([1, 2])], constants=[2], mode="linear")
    assert y.tolist() == [[a, int(Fraction(3 * a + b, 4)), int(Fraction(a + 3 * b, 4)), b] for a, b in x.tolist()]


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_keeps_a_flat_area(run, mode):
    x = np.full((3, 5), 2**62 + 1)
    assert (result(run, "Resize", [x, None, np.float32([2.4, 1.5])], constants=[2], mode=mode) == x[0, 0]).all()


def test_resize_of_small_int32_is_as_in_onnxruntime(run):
    agrees(
        run, "Resize", [integers(-99, 99, 4, 6, dtype=np.int32), None, np.float32([2, 4])], constants=[2], mode="linear"
    )


@pytest.mark.parametrize("dtype", WIDE)
def test_a_cubic_overshoot_saturates(dtype):
    info = np.iinfo(dtype)
    x = np.array([info.min, info.min, info.max, info.max], dtype)
    y = result(run_reference, "Resize", [x, None, np.float32([2])], mode="cubic").tolist()
    assert (y[:3], y[-3:]) == ([info.min] * 3, [info.max] * 3)


def test_grid_sample(run):
    x, grid = i64(123456789, 123456793).reshape(1, 1, 1, 2), np.float32([[[[-1, 0], [-0.5, 0], [3, 0]]]])
    assert result(run, "GridSample", [x, grid], align_corners=1).ravel().tolist() == [123456789, 123456790, 0]


def test_other_operators_keep_every_bit(run):
    n = 2**62 + 1
    assert result(run, "Mod", [i64(n, -n), i64(10, 10)], fmod=1).tolist() == [5, -5]
    assert result(run, "CumSum", [i64(n, 2), i64(0)]).tolist() == [n, n + 2]
    assert result(run, "Clip", [i64(0, n + 1), np.int64(n)]).tolist() == [n, n + 1]
    assert result(run, "Einsum", [i64(n, 1), i64(1, 1)], equation="i,i").tolist() == n + 1
    assert result(run, "OneHot", [i64(2**32 + 1, 1), i64(2), i64(0, n)]).tolist() == [[0, 0], [0, n]]
    assert result(run, "ReduceSumSquare", [i64(123456789)]).tolist() == [123456789**2]
