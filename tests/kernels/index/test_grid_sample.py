"""The GridSample kernel against the formula in tables of taps."""

import numpy as np
import pytest

from tests.support.graphs import check, check_as_sizes_change, make_engine, normal, plan_of, with_outliers
from tests.support.plans import names
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32
from vkinfer.ops.grid_sampling import GridSample

ZEROS = GridSample("linear", "zeros", align_corners=False)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("shape", [(2, 8, 7, 10), (2, 3, 7, 10), (2, 1, 1, 5)], ids=str)
def test_points_inside_on_and_outside_the_image(check_with_low_limits, shape, padding, align_corners):
    op, grid = GridSample("linear", padding, align_corners), normal(2, 5, 9, 2)
    grid[0, 0, :, 0] = grid[1, 1, :, 1] = [-1, 1, 0, np.nan, np.inf, -np.inf, 3e38, -1.1, 1.1]
    check_with_low_limits(lambda *values: op.of(*values) + 1, normal(*shape), grid, tolerance=1e-5)


def test_pixels_that_are_left_out_may_be_infinite(check_with_low_limits):
    op, grid = GridSample("linear", "zeros", align_corners=True), np.float32([[[[0, -1], [0, 1], [-9, -9], [9, 9]]]])
    x = with_outliers(normal(1, 4, 2, 3))
    assert np.isfinite(check_with_low_limits(op.of, x, grid, tolerance=1e-6)).all()


def test_float16_pixels(device):
    check(make_engine(device), ZEROS.of, normal(2, 8, 7, 10, dtype=np.float16), normal(2, 5, 9, 2), tolerance=1e-3)


def test_float16_precision_keeps_the_digits_of_the_grid(device):
    """In float16, coordinates near the edge of this image would be a quarter of a pixel out."""

    def warp(x, offsets):
        grid = ops.matmul(offsets, ops.constant(np.eye(2, dtype=np.float32))) + 0.99
        return ops.matmul(ZEROS.of(x, grid), ops.full((4, 64), 0.25, FLOAT32))

    check(make_engine(device, half=True), warp, normal(1, 4, 2, 2000), normal(1, 3, 40, 2) / 100, tolerance=1e-2)


def test_changing_sizes(device):
    def inputs(n):
        return normal(2, 4, n, n + 3), normal(2, n + 1, 6, 2)

    check_as_sizes_change(make_engine(device), ZEROS.of, inputs, [(5,), (7,), (9,)], tolerance=1e-5)


def test_one_launch_and_no_table():
    assert names(plan_of(lambda *x: ZEROS.of(*x) * 2, normal(2, 3, 50, 60), normal(2, 9, 9, 2))) == ["grid_sample"]
