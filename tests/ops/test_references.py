"""Checks the primitives' reference implementations against NumPy, and against definitions written as loops."""

from itertools import product

import numpy as np
import pytest

from tests.support.graphs import assert_close, normal, reference, whole
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import placeholder
from vkinfer.ops.reductions import MAX_ROW_LENGTH

WINDOW = ops.Window((2, 3), (2, 3), (2, 1), (1, 0), (2, 2))


def taps(window, counts, space):
    """Yield each window's position, each of its taps, and the tap's position in `space`, skipping padding."""
    for position, tap in product(np.ndindex(*counts), np.ndindex(*window.size)):
        at = np.multiply(position, window.strides) + np.multiply(tap, window.dilations) - window.before
        if (at >= 0).all() and (at < space).all():
            yield (..., *position), (..., *tap), (..., *at)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_grouped_convolution(dtype):
    x, weights = whole(2, 4, 6, 7, dtype=dtype), whole(6, 2, 2, 3, dtype=dtype)
    expected = np.zeros((2, 6, 4, 3), dtype)
    for position, tap, at in taps(WINDOW, (4, 3), (6, 7)):
        expected[position] += np.einsum("ngc,gfc->ngf", x[at].reshape(2, 2, 2), weights[tap].reshape(2, 3, 2)).reshape(
            2, 6
        )
    assert_close(*reference(lambda x, w: ops.conv(x, w, WINDOW, 2), x, weights), expected)


def test_grouped_transposed_convolution():
    x, weights = whole(2, 4, 4, 3), whole(4, 3, 2, 3)
    expected = np.zeros((2, 6, 6, 7), np.float32)
    for position, tap, at in taps(WINDOW, (4, 3), (6, 7)):
        expected[at] += np.einsum("ngc,gcf->ngf", x[position].reshape(2, 2, 2), weights[tap].reshape(2, 2, 3)).reshape(
            2, 6
        )
    assert_close(*reference(lambda x, w: ops.conv_transpose(x, w, WINDOW, 2), x, weights), expected)


@pytest.mark.parametrize(("function", "empty"), [("add", 0), ("maximum", -np.inf)])
def test_pooling(function, empty):
    x = whole(2, 4, 6, 7, high=-1)
    expected = np.full((2, 4, 4, 3), empty, np.float32)
    for position, _, at in taps(WINDOW, (4, 3), (6, 7)):
        expected[position] = getattr(np, function)(expected[position], x[at])
    assert_close(*reference(lambda x: ops.pool(function, x, WINDOW), x), expected)


def test_slices_follow_python():
    x = whole(5, low=0, high=99)
    bounds = [None, -7, -2, 0, 3, 7]
    for start, stop, step in product(bounds, bounds, [-3, -1, 1, 2]):
        assert_close(ops.slice_axis(ops.constant(x), 0, start, stop, step).numpy(), x[start:stop:step])


@pytest.mark.parametrize(
    ("widths", "expected"), [((1, 2), [9, 1, 2, 3, 9, 9]), ((-1, 1), [2, 3, 9]), ((-4, 3), [9, 9]), ((3, -4), [9, 9])]
)
def test_pads_add_and_remove(widths, expected):
    assert ops.pad(ops.constant([1, 2, 3]), [widths], 9).numpy().tolist() == expected


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3))]
)
def test_matmul_follows_numpy(left, right):
    a, b = whole(*left), whole(*right)
    assert_close(*reference(ops.matmul, a, b), np.asarray(a @ b))


def test_an_empty_reduction_is_its_identity():
    empty = ops.constant(np.empty((0,), np.float32))
    results = [ops.reduce(function, empty).numpy() for function in ("add", "multiply", "minimum", "maximum")]
    assert results == [0, 1, np.inf, -np.inf]


def test_a_float16_mean_survives_a_sum_that_overflows():
    assert reference(ops.mean, np.full(100, 60_000, np.float16)) == [60_000]


@pytest.mark.parametrize("length", [7, MAX_ROW_LENGTH + 1])
def test_short_and_long_rows_have_one_definition(length):
    x = normal(2, length)
    weights, centred = np.exp(x), x - x.mean(1, keepdims=True)
    assert_close(*reference(ops.softmax, x), weights / weights.sum(1, keepdims=True), 1e-5)
    expected = centred / np.sqrt(centred.var(1, keepdims=True) + np.float32(0.1))
    assert_close(*reference(lambda x: ops.normalize(x, 1, 0.1), x), expected, 1e-5)


def test_views_that_undo_each_other_vanish():
    x = placeholder(FLOAT32, (2, 3, 4))
    assert ops.move_axis(ops.move_axis(x, 0, 2), 2, 0) is x
    assert ops.reshape(ops.reshape(x, (6, -1)), x.shape) is x
    assert ops.take(x, ops.constant([0, 1, -1]), 1) is x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.reshape(x, (5, -1)), r"cannot reshape \[2, 3, 4\] to \[5, -1\]"),
        (lambda x: ops.transpose(x, (1, 0)), "not a permutation"),
        (lambda x: ops.broadcast_to(x, (3, 4)), "cannot broadcast"),
        (lambda x: ops.squeeze(x, [0]), "cannot squeeze"),
        (lambda x: ops.split(x, [1, 1], 1), "do not make up an axis of size 3"),
        (lambda x: ops.concat([x, ops.move_axis(x, 1, 2)], 0), "along axis 0"),
        (lambda x: ops.concat([x, ops.cast(x, INT32)], 0), "float32 and int32"),
        (lambda x: ops.pad(x, [(-2, -1)]), "remove more than the 2 elements"),
        (lambda x: ops.take(x, ops.constant([2])), "index 2 is out of range"),
        (lambda x: ops.take(x, x), "not an integer type"),
        (lambda x: ops.matmul(x, x), "cannot multiply"),
        (lambda x: ops.conv(x, x, ops.Window((4,), (1,), (1,), (0,), (0,)), 2), "3 channels, weights expect 6"),
        (lambda x: ops.pool("add", x, ops.Window((9,), (1,), (1,), (0,), (0,))), "does not fit"),
    ],
)
def test_misuse_names_the_cause(function, message):
    with pytest.raises(ShapeError, match=message):
        function(placeholder(FLOAT32, (2, 3, 4)))
