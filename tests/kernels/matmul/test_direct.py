"""Direct convolution on cooperative matrices. Whole numbers keep its sums exact."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support.graphs import (
    HOPPER,
    assert_close,
    check,
    make_engine,
    normal,
    plan_of,
    reference,
    traced,
    whole,
    with_outliers,
)
from tests.support.kernel_choices import LARGE, always, assert_symbolic, known_layout_engine, shaders
from vkinfer import ops
from vkinfer.core.graph import evaluate
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul import direct

TILINGS = direct.listed_tilings(HOPPER)


def engine_for(device, tiles):
    if not tiles.fits(device.traits):
        pytest.skip("the tiling does not fit the device")
    return make_engine(device, tuned=always(tiles)) if tiles.bf16x6 else known_layout_engine(device, always(tiles))


def convolution(filters, channels, side=3, before=(1, 1), after=(1, 1), stride=1):
    weights = ops.constant(whole(filters, channels, side, side, low=-1, high=1))
    window = ops.Window((side, side), (stride, stride), (1, 1), before, after)
    return lambda x: ops.move_axis(ops.conv(ops.move_axis(x, -1, 1), weights, window), 1, -1)


def test_each_lane_finds_its_weights_in_one_load():
    weights = np.arange(40 * 3 * 3 * 24, dtype=np.float32).reshape(40, 3, 3, 24) + 1
    (laid,) = evaluate([direct.in_fragments(ops.constant(weights))])
    sets, groups, column, row, fragment, lane = 0, 1, 2, 1, 1, 4 * 5 + 1
    own = laid.reshape(2, 2, 3, 3, 2, 32, 2, 2, 2)[sets, groups, column, row, fragment, lane]
    np.testing.assert_array_equal(own.transpose(1, 0, 2).reshape(2, 4), weights[22:24, row, column, 20:24])
    assert np.count_nonzero(laid) == weights.size


@pytest.mark.parametrize(
    ("stride", "known", "wanted"),
    [(1, True, True), (2, True, False), (1, False, False)],
    ids=["plain", "strided", "other"],
)
def test_it_is_chosen_for_few_filters_on_a_large_image(stride, known, wanted):
    target, image = Target(replace(LARGE, known_fragments=known), half=True), np.zeros((1, 256, 256, 64), np.float16)
    plan = plan_of(lambda x: convolution(32, 64, stride=stride)(ops.cast(x, np.dtype("f4"))), image, target=target)
    assert (direct.SHADER in shaders(plan)) == wanted


@pytest.mark.parametrize("tiles", TILINGS, ids=lambda tiles: "-".join(map(str, vars(tiles).values())))
def test_each_tiling(device, tiles):
    step, (height, width), filters = 16 * tiles.depth * tiles.k_slices, tiles.size, 32 * tiles.sets + 12
    conv, x = convolution(filters, 3 * step - 8), whole(2, height + 3, 2 * width - 3, 3 * step - 8, low=-1, high=1)

    def layer(x, bias, residual):
        return ops.relu(conv(x) + bias) + residual

    engine, operands = engine_for(device, tiles), (x, whole(filters), whole(*x.shape[:3], filters))
    assert shaders(plan_of(layer, *operands, target=engine.target)) == [tiles.shader]
    check(engine, layer, *operands)
    check(engine_for(device, replace(tiles, splits=2)), layer, *operands)
    check(engine, convolution(3, step, 2, (1, 0), (1, 2)), whole(1, 9, 11, step, low=-1, high=1))


@pytest.mark.parametrize("tiles", [TILINGS[0], TILINGS[len(HOPPER.matmul.direct) - 1], TILINGS[-1]], ids=str)
def test_infinities_stay_in_their_windows_and_sizes_may_change(device, tiles):
    channels = 16 * tiles.depth * tiles.k_slices
    engine, conv = engine_for(device, tiles), convolution(36, channels)
    (result,) = check(engine, conv, with_outliers(whole(1, 20, 19, channels, low=-1, high=1)))
    assert np.isfinite(result[0, 2:-2]).all()
    assert_symbolic(engine, conv, lambda n: [whole(1, n, n + 1, channels, low=-1, high=1)], lengths=(9, 10, 11, 17, 7))


def test_float32_has_its_own_error_and_range(device):
    """Each channel has a scale of its own, which its weights undo."""
    tiles, scales = next(tiles for tiles in TILINGS if tiles.bf16x6), np.exp2(whole(500, low=-80, high=80))
    weights, window = normal(40, 500, 3, 3) / scales[:, None, None], ops.Window((3, 3), *[(1, 1)] * 4)

    def conv(x, weights):
        return ops.conv(ops.move_axis(x, -1, 1), weights, window)

    engine, x = engine_for(device, tiles), normal(1, 9, 9, 500) * scales
    for pixels, filters in ((x, weights), (abs(x), abs(weights))):
        (exact,) = reference(conv, pixels.astype(np.float64), filters.astype(np.float64))
        (result,) = traced(engine, partial(conv, weights=ops.constant(filters)))(pixels)
        assert_close(result.astype(np.float64), exact, 3e-6)
    infinite = ops.constant(with_outliers(whole(40, 16, 3, 3)))
    assert np.isinf(check(engine, lambda x: conv(x, infinite), whole(1, 9, 9, 16, low=1, high=3))[0]).any()
