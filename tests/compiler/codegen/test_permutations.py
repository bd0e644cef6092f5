"""Elementwise ops that join a kernel although it stores its results in another order."""

import pytest

from tests.support.graphs import check, check_as_sizes_change, make_engine, plan_of, whole
from tests.support.plans import assert_no_hazards, assert_within_limits, names
from vkinfer import ops
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Target

ROOMY = Target(Traits(max_storage_buffers=8))


def inputs(batch=2, rows=3):
    """Windows of 2 x 3 pixels, in `rows` rows of two, and an image of the same size."""
    return whole(batch, rows, 2, 2, 3, 8), whole(batch, rows * 2, 6, 8, seed=1)


def merged(windows):
    projected = ops.matmul(windows, ops.constant(whole(8, 8)))
    return ops.reshape(ops.transpose(projected, (0, 1, 3, 2, 4, 5)), (windows.shape[0], windows.shape[1] * 2, 6, 8))


def residual(windows, image):
    return ops.maximum(merged(windows) - image, 1)


def read_twice(windows, image):
    y = merged(windows)
    return y + image, y * 2


def later_operand(windows, image):
    return merged(windows) - ops.reduce("add", image, [3], keepdims=True)


def read_out_of_order(windows, image):
    y = merged(windows)
    return y - ops.flip(y, [1]) + image


def many_operands(windows, image):
    return merged(windows) + image - ops.constant(whole(*image.shape, seed=2))


def test_a_residual_joins_the_matmul():
    plan = plan_of(residual, *inputs(), target=ROOMY)
    assert names(plan) == ["matmul"]


def test_a_batch_norm_joins_a_transposed_convolution(device):
    window = ops.Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0))

    def layer(x):
        doubled = ops.conv_transpose(ops.move_axis(x, -1, 1), ops.constant(whole(16, 12, 2, 2)), window)
        return ops.relu(ops.move_axis(doubled, 1, -1) * ops.constant(whole(12)) + ops.constant(whole(12, seed=1)))

    assert names(plan_of(layer, whole(2, 5, 7, 16), target=ROOMY)) == ["matmul"]
    check_as_sizes_change(make_engine(device), layer, lambda n: [whole(2, n, 7, 16)], [(5,), (6,), (7,)])


@pytest.mark.parametrize("function", [read_twice, later_operand, read_out_of_order, many_operands])
def test_ops_that_cannot_join_stay_apart(device, function):
    engine = make_engine(device, max_storage_buffers=4)
    plan = plan_of(function, *inputs(), target=engine.target)
    assert "map" in names(plan)
    assert_no_hazards(plan)
    assert_within_limits(plan, engine.target.traits)
    check(engine, function, *inputs())


@pytest.mark.parametrize("half", [False, True])
def test_results_are_right_as_sizes_change(device, half):
    def of_windows(windows, image):
        return residual(windows, ops.reshape(image, (windows.shape[0], windows.shape[1] * 2, 6, 8)))

    def alike(batch, rows):
        return [whole(batch, rows, 2, 2, 3, 8, seed=seed) for seed in (0, 1)]

    check_as_sizes_change(make_engine(device, half=half), of_windows, alike, [(2, 3), (4, 7), (3, 6)])
