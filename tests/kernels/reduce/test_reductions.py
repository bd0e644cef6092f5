"""Reductions, softmax and normalisation against the reference."""

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, normal, whole
from vkinfer import ops

REDUCTIONS = [
    ((5,), [0]),
    ((7, 33), [1]),
    ((3, 1024), [1]),
    ((33, 7), [0]),
    ((3, 50, 8), [1]),
    ((3, 4, 5, 6), [0, 2]),
    ((3, 4, 5, 6), [1, 3]),
    ((2, 70_001), [1]),
    ((40_000, 5), [0]),
]
ROWS = [(3, 1), (5, 7), (9, 64), (3, 1001), (2, 4096), (2, 70_000)]


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS)
def test_sums(engine, shape, axes):
    check(engine, lambda x: ops.reduce("add", x, axes), whole(*shape))


@pytest.mark.parametrize(("shape", "axis"), [((7, 33), 1), ((33, 7), 0)])
def test_lanes_past_the_end_do_not_count(device, shape, axis):
    def extremes(x):
        return ops.reduce("maximum", -x, [axis]), ops.reduce("minimum", x, [axis]), ops.reduce("multiply", x, [axis])

    check(make_engine(device), extremes, whole(*shape, low=1, high=2))


def test_maximum_keeps_nan_and_infinity(engine):
    x = normal(4, 33)
    x[0, 32], x[1], x[2, 5] = np.nan, -np.inf, np.inf
    check(engine, lambda x: ops.reduce("maximum", x, [1]), x)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8, np.bool_, np.float16])
def test_other_dtypes(device, dtype):
    function = "maximum" if dtype == np.bool_ else "add"
    for shape, axis in [((7, 33), 1), ((33, 7), 0), ((2, 40_001), 1)]:
        check(make_engine(device), lambda x, axis=axis: ops.reduce(function, x, [axis]), whole(*shape, dtype=dtype))


def test_strided_and_broadcast_views_are_reduced(engine):
    def sums(x, row):
        stepped = ops.slice_axis(ops.transpose(x, [2, 0, 1]), 0, None, None, -2)
        return ops.reduce("add", stepped, [2]), ops.reduce("add", ops.broadcast_to(row, (6, 8)), [0]) + row

    check(engine, sums, whole(3, 5, 8), whole(8))


def test_a_long_sum_stays_accurate(engine):
    check(engine, ops.mean, normal(3_000_000) + 100, tolerance=2e-6)


@pytest.mark.parametrize("last", [False, True])
def test_ties_for_the_extreme(device, last):
    check(make_engine(device), lambda x: ops.arg_extreme("maximum", x, 1, last=last), whole(7, 33))


@pytest.mark.parametrize("shape", ROWS)
def test_softmax(engine, shape):
    check(engine, ops.softmax, normal(*shape) * 3 + 500, tolerance=1e-5)


def test_softmax_along_a_leading_axis_with_masked_positions(engine):
    x = normal(300, 5)
    x[:290] = -np.inf
    check(engine, lambda x: ops.softmax(x, 0), x, tolerance=1e-5)


@pytest.mark.parametrize("shape", ROWS)
def test_layer_norm_with_scale_and_bias(engine, shape):
    def layer(x, scale, bias):
        return ops.normalize(x, -1, 1e-5) * scale + bias

    check(engine, layer, normal(*shape) + 5, normal(shape[-1]), normal(shape[-1], seed=1), tolerance=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-3)])
def test_rms_norm_of_values_whose_squares_overflow_float16(device, dtype, tolerance):
    x = (normal(5, 3, 21) * 1000).astype(dtype)
    check(make_engine(device), lambda x: ops.normalize(x, 1, 1e-5, center=False), x, tolerance=tolerance)


@pytest.mark.parametrize("size", [96, 190, 768, 1030, 9001])
def test_threads_that_hold_several_quads_of_a_row(device, size):
    engine, x = make_engine(device, "wide", compute_units=1), normal(300 if size < 2000 else 5, size) + 1
    check(engine, lambda x: [ops.normalize(x, -1, 1e-5) * x + 1, ops.softmax(x)], x, tolerance=2e-5)
