"""Group norms and instance norms of tensors whose channels are last."""

from functools import partial

import numpy as np
import pytest

from tests.support.graphs import check, check_as_sizes_change, make_engine, normal, plan_of
from tests.support.plans import assert_no_hazards, names
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.core.graph import placeholder
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Target

ROOMY = Target(Traits(max_storage_buffers=8))
SAME = ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
BY_MOMENTS = ["moments", "merge_moments", "map"]


def rows_of(x, groups):
    return ops.normalize(ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups * x.shape[2] * x.shape[3])), 2, 1e-3)


def exported(x, groups, uniform=True):
    """PyTorch's form: an instance norm of the groups, whose scales are one, and then each channel's scale and bias."""
    scale, bias = (
        np.full((groups, 1), n, x.dtype) if uniform else normal(groups, 1, dtype=x.dtype) + n for n in (1, 0)
    )
    y = ops.reshape(rows_of(x, groups) * ops.constant(scale) + ops.constant(bias), x.shape)
    scale, bias = (ops.constant(normal(x.shape[1], 1, 1, dtype=x.dtype, seed=seed)) for seed in (0, 1))
    y = y * scale + bias
    return y * ops.elementwise("sigmoid", y)


def on_pixels(function):
    return lambda pixels: ops.move_axis(function(ops.move_axis(pixels, -1, 1)), 1, -1)


@pytest.mark.parametrize(("side", "groups"), [(8, 8), (256, 4), (256, 16), (512, 16)])
def test_a_norm_and_its_activation_read_twice_and_write_once(side, groups):
    pixels = placeholder(FLOAT32, (1, side, side, 16))
    plan = plan_of(on_pixels(partial(exported, groups=groups)), pixels, target=ROOMY)
    assert names(plan) == BY_MOMENTS
    assert sum(launch.cost.nbytes for launch in plan.launches) < 3.3 * 4 * pixels.size
    assert all(launch.bindings[0].storage.dtype == FLOAT32 for launch in plan.launches)
    assert_no_hazards(plan)


@pytest.mark.parametrize(("shape", "groups"), [((2, 5, 7, 24), 3), ((1, 33, 31, 40), 2), ((3, 1, 2, 4), 1)])
def test_small_groups_of_whole_quads_take_one_launch(device, shape, groups):
    function, pixels = on_pixels(partial(exported, groups=groups)), normal(*shape) + 2
    assert names(plan_of(function, pixels, target=ROOMY)) == ["layer_norm"]
    check(make_engine(device), function, pixels, tolerance=2e-5)


def test_groups_that_are_rows_in_memory_take_one_launch():
    assert names(plan_of(partial(exported, groups=4), normal(2, 16, 8, 8), target=ROOMY)) == ["layer_norm"]


def test_a_norm_whose_rows_have_another_reader_is_computed_once():
    def both(pixels):
        x = ops.move_axis(pixels, -1, 1)
        return ops.reshape(rows_of(x, 4), x.shape) * 2, rows_of(x, 4) * 3

    kinds = names(plan_of(both, normal(2, 8, 8, 16), target=ROOMY))
    assert kinds.count("layer_norm") == 1 and "moments" not in kinds


@pytest.mark.parametrize("half", [False, True])
def test_results_are_right_as_sizes_change(device, half):
    def block(x):
        return exported(ops.conv(x, ops.constant(normal(24, 8, 3, 3) / 8), SAME) + 1, 4, uniform=False)

    points, tolerance = [(2, 5, 4), (4, 17, 19), (3, 14, 18)], 2e-2 if half else 1e-4
    engine = make_engine(device, half=half)
    check_as_sizes_change(engine, on_pixels(block), lambda *sizes: [normal(*sizes, 8)], points, tolerance)


def test_float16_tensors_have_float32_statistics(device):
    pixels = (normal(2, 9, 9, 8) * 1000).astype(FLOAT16)
    check(make_engine(device), on_pixels(partial(exported, groups=2)), pixels, tolerance=1e-2)


def test_near_misses_keep_their_meaning(device):
    def others(pixels):
        x = ops.move_axis(pixels, -1, 1)
        along_rows = ops.reshape(rows_of(x, 2) * ops.constant(normal(36)), x.shape)
        by_image = ops.reshape(rows_of(x + 1, 2) * ops.constant(normal(2, 1, 1)), x.shape)
        return along_rows, by_image, ops.reshape(rows_of(x * 2, 2), (2, 3, 24)), ops.reshape(rows_of(-x, 2), (1, 4, 36))

    check(make_engine(device), others, normal(2, 3, 3, 8), tolerance=1e-5)
