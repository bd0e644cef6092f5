"""Convolution and pooling against the reference. Operands are small whole numbers, so results must be exact."""

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, normal, plan_of, reference, traced, whole
from tests.support.kernel_choices import always
from tests.support.plans import names
from vkinfer import ops
from vkinfer.kernels.matmul import winograd


def window(size, stride=1, dilation=1, before=0, after=None):
    fields = (stride, dilation, before, before if after is None else after)
    return ops.Window(size, *(field if isinstance(field, tuple) else (field,) * len(size) for field in fields))


# The input's shape, filters, groups and window.
CONVOLUTIONS = {
    "3x3": ((2, 8, 9, 11), 16, 1, window((3, 3), before=1)),
    "stem": ((1, 3, 23, 21), 8, 1, window((7, 7), 2, before=3)),
    "patches": ((1, 3, 16, 16), 8, 1, window((8, 8), 8)),
    "pointwise": ((2, 8, 5, 7), 16, 1, window((1, 1))),
    "pointwise with a stride": ((2, 8, 5, 7), 16, 1, window((1, 1), 2)),
    "pointwise with pads": ((2, 8, 5, 7), 16, 1, window((1, 1), before=2, after=0)),
    "uneven everything": ((2, 5, 12, 13), 7, 1, window((2, 3), (3, 2), (2, 3), (0, 4), (3, 1))),
    "window past the input": ((2, 8, 2, 2), 16, 1, window((5, 5), before=2)),
    "negative pads": ((2, 8, 9, 11), 16, 1, window((3, 3), before=-1, after=-2)),
    "groups": ((2, 16, 6, 7), 16, 2, window((3, 3), before=1)),
    "narrow groups": ((1, 48, 5, 6), 24, 12, window((3, 3), before=1)),
    "ragged groups": ((2, 9, 6, 7), 15, 3, window((3, 2), before=1)),
    "pointwise groups": ((2, 16, 6, 7), 16, 2, window((1, 1))),
    "channel multiplier": ((2, 3, 6, 7), 6, 3, window((3, 3), before=1)),
    "1-d": ((2, 8, 50), 16, 1, window((5,), 2, 3, 4)),
    "1-d from one channel": ((2, 1, 90), 16, 1, window((10,), 5)),
    "3-d": ((2, 8, 5, 6, 7), 8, 1, window((2, 3, 2), (2, 1, 2), (1, 2, 1), (1, 2, 0))),
    "4-d": ((1, 2, 3, 4, 3, 4), 3, 1, window((2, 2, 2, 2))),
    "depthwise": ((2, 8, 9, 11), 8, 8, window((3, 3), before=1)),
    "ragged depthwise": ((2, 5, 9, 11), 5, 5, window((3, 2), (2, 1), (1, 2), (1, 0), (0, 2))),
    "depthwise 1-d": ((2, 8, 30), 8, 8, window((4,), before=3, after=0)),
    "depthwise 3-d": ((1, 4, 4, 5, 6), 4, 4, window((2, 2, 3), before=1)),
    "depthwise past the unrolled size": ((1, 3, 14, 14), 3, 3, window((13, 13), before=6)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(either_precision, name):
    shape, filters, groups, slide = CONVOLUTIONS[name]
    weights = ops.constant(whole(filters, shape[1] // groups, *slide.size))
    check(either_precision, lambda x: ops.conv(x, weights, slide, groups), whole(*shape, seed=1))


@pytest.mark.parametrize("name", ["3x3", "ragged groups", "depthwise"])
def test_weights_that_are_inputs(device, name):
    shape, filters, groups, slide = CONVOLUTIONS[name]
    weights = whole(filters, shape[1] // groups, *slide.size)
    check(make_engine(device), lambda x, w: ops.conv(x, w, slide, groups), whole(*shape, seed=1), weights)


def with_infinities(x):
    """Return `x` with an infinity of each sign and a NaN, at indices that depend only on its size."""
    x = x.copy()
    x.flat[np.random.default_rng(x.size).choice(x.size, 3, replace=False)] = np.inf, -np.inf, np.nan
    return x


# The convolutions whose implicit GEMM on cooperative matrices has extra terms with a factor of zero.
ZERO_FILLED = {
    "stem": CONVOLUTIONS["stem"],
    "a stem of one column": ((1, 3, 9, 12), 8, 1, window((3, 1), 2)),
    "narrow groups": CONVOLUTIONS["narrow groups"],
    "pointwise groups": CONVOLUTIONS["pointwise groups"],
    "ragged groups": ((1, 6, 4, 5, 6), 10, 2, window((2, 2, 3), 2, before=1)),
}


@pytest.mark.parametrize("name", ZERO_FILLED)
def test_what_is_not_finite_stays_within_its_windows_and_groups(device, name):
    shape, filters, groups, slide = ZERO_FILLED[name]
    weights = ops.constant(whole(filters, shape[1] // groups, *slide.size, low=1))
    for profile in ("native", "wide"):
        engine = make_engine(device, profile, half=True)
        check(engine, lambda x: ops.conv(x, weights, slide, groups) + 1, with_infinities(whole(*shape, seed=1)))


def test_a_residual_block_keeps_float32_accuracy(engine):
    first, second, bias = (ops.constant(x) for x in (normal(8, 8, 3, 3), normal(8, 1, 3, 3), normal(8, 1, 1)))
    slide = window((3, 3), before=1)

    def residual_block(x):
        return ops.conv(ops.relu(ops.conv(x, first, slide) + bias), second, slide, 8) + x

    check(engine, residual_block, normal(2, 8, 10, 9), tolerance=2e-5)


@pytest.mark.parametrize(
    ("shape", "filters", "groups", "slide"),
    [
        ((2, 8, 5, 6), 4, 1, window((2, 2), 2)),
        ((1, 6, 5, 6), 4, 2, window((3, 4), (2, 3), (2, 1), (1, 0), (-1, 2))),
        ((2, 8, 20), 4, 1, window((16,), 8, before=4)),
    ],
)
def test_transposed_convolution(either_precision, shape, filters, groups, slide):
    weights = ops.constant(whole(shape[1], filters // groups, *slide.size))
    check(either_precision, lambda x: ops.conv_transpose(x, weights, slide, groups), whole(*shape, seed=1))


@pytest.mark.parametrize(("channels", "groups"), [(8, 1), (3, 1), (8, 4), (8, 8)])
def test_a_transposed_convolution_multiplies_no_padding(either_precision, channels, groups):
    weights, slide = ops.constant(with_infinities(whole(channels, 8 // groups, 3, 2))), window((3, 2), (2, 1))
    check(either_precision, lambda x: ops.conv_transpose(x, weights, slide, groups), whole(1, channels, 3, 4, low=1))


@pytest.mark.parametrize(("channels", "stride"), [(8, 1), (7, 2)])
def test_strips_of_neighbours_share_their_loads(device, channels, stride):
    engine = make_engine(device, "minimal")
    weights, slide = ops.constant(whole(channels, 1, 3, 3)), window((3, 3), stride, before=1)

    def layers(x):
        return ops.conv(x, weights, slide, channels) + ops.pool("maximum", x, slide)

    x = whole(2, channels, 37, 43)
    assert any(launch.constants.get("STRIP", 1) > 1 for launch in plan_of(layers, x, target=engine.target).launches)
    check(engine, layers, x)


@pytest.mark.parametrize(
    ("units", "width", "constant", "wanted"), [(1, 41, "STRIP", 7), (1, 39, "STRIP", 8), (128, 9, "TEAM", 8)]
)
@pytest.mark.parametrize("size", [(5, 5), (9, 3)])
def test_long_strips_and_windows_that_threads_share(device, units, width, constant, wanted, size):
    engine = make_engine(device, "wide", compute_units=units)
    weights, slide = ops.constant(whole(6, 1, *size)), window(size, before=tuple(side // 2 for side in size))

    def layers(x):
        return ops.conv(x, weights, slide, 6), ops.pool("maximum", x, slide)

    x = whole(2, 6, 19, width)
    launches = plan_of(layers, x, target=engine.target).launches
    assert {launch.constants[constant] for launch in launches if "STRIP" in launch.constants} == {wanted}
    check(engine, layers, x)


@pytest.mark.parametrize("function", ["add", "maximum"])
@pytest.mark.parametrize(
    ("shape", "slide"),
    [
        ((2, 8, 9, 11), window((3, 3), 2, before=1)),
        ((2, 3, 9, 11), window((2, 3), (1, 2), (2, 1), (0, 1), (1, 2))),
        ((1, 5, 20), window((4,), 3, after=2)),
        ((1, 4, 4, 5, 6), window((2, 2, 2), 2, before=1)),
        ((1, 3, 14, 15), window((13, 13), before=1)),
    ],
)
def test_pooling_leaves_padding_out(device, function, shape, slide):
    check(make_engine(device), lambda x: ops.pool(function, x, slide), whole(*shape, low=-9, high=-1))


def test_padding_is_not_read_from_the_neighbouring_memory(either_precision):
    x = np.pad(whole(1, 6, 7, 8), [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=np.nan)
    dense, depthwise = ops.constant(whole(8, 8, 3, 3)), ops.constant(whole(8, 1, 3, 3))
    slide = window((3, 3), before=1)

    def layers(x):
        inside = ops.move_axis(ops.pad(x, [(0, 0), (-1, -1), (-1, -1)]), -1, 1)
        return ops.conv(inside, dense, slide), ops.conv(inside, depthwise, slide, 8), ops.pool("add", inside, slide)

    check(either_precision, layers, x)


@pytest.mark.parametrize("space", [(1,), (1, 5), (5, 1), (1, 1)], ids=str)
def test_padded_windows_over_an_axis_of_one_element(either_precision, space):
    """Such an axis keeps whatever stride it had, which need not be a whole number of chunks."""
    ones = (1,) * len(space)
    window = ops.Window((3,) * len(space), ones, ones, ones, ones)
    full, depthwise = ops.constant(whole(8, 8, *window.size)), ops.constant(whole(8, 1, *window.size))

    def layers(pixels):
        x = ops.move_axis(pixels, -1, 1) + 1
        return ops.conv(x, full, window), ops.conv(x, depthwise, window, 8), ops.pool("maximum", x, window)

    check(either_precision, layers, whole(2, *space, 8))


def winograd_engines(device, **options):
    """An engine for each Winograd tiling. A software device compiles those too slowly, so it gets one small tiling."""
    tilings = (
        [winograd.WinogradTiling(8, 8, 8, 2, 4)]
        if device.traits.software
        else [tiles for tiles in winograd.listed_tilings(device.traits.family) if not tiles.half]
    )
    return [make_engine(device, tuned=always(tiles), **options) for tiles in tilings if tiles.fits(device.traits)]


@pytest.mark.parametrize(
    ("shape", "before", "half"),
    [((2, 32, 7, 10), 1, False), ((1, 16, 5, 5), 0, False), ((1, 16, 1, 4), 1, False), ((3, 16, 13, 9), -1, True)],
    ids=str,
)
def test_winograd_with_odd_sizes_and_an_epilogue(device, shape, before, half):
    slide = window((3, 3), before=before, after=1)
    weights, bias = ops.constant(whole(36, shape[1], 3, 3, low=-1, high=1)), ops.constant(whole(36, 1, 1))

    def layer(x):
        return ops.relu(ops.conv(x, weights, slide) + bias)

    for engine in winograd_engines(device, half=half, matrix_shape=None, packed_float16=False):
        assert "winograd" in names(plan_of(layer, whole(*shape), target=engine.target))
        check(engine, layer, whole(*shape))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_winograd_keeps_float32_accuracy_at_any_magnitude(device, scale):
    x, weights = normal(1, 64, 9, 8) * np.float32(scale), normal(16, 64, 3, 3)

    def layer(x, weights):
        return ops.conv(x, weights, window((3, 3), before=1))

    (exact,) = reference(layer, x.astype(np.float64), weights.astype(np.float64))
    for engine in winograd_engines(device):
        (result,) = traced(engine, lambda x: layer(x, ops.constant(weights)))(x)
        assert np.abs(result - exact).max() < 1e-6 * np.abs(exact).max()


@pytest.mark.parametrize("number", [np.nan, np.inf, 2.0**127])
def test_winograd_keeps_extreme_numbers_as_a_direct_sum_does(device, number):
    x, weights = whole(2, 16, 8, 9), ops.constant(whole(16, 16, 3, 3, low=-1, high=1))
    x[0, 3, 2, 5], x[1, 0, 7, 0] = number, -number
    for engine in winograd_engines(device):
        check(engine, lambda x: ops.conv(x, weights, window((3, 3), before=1)), x, tolerance=1e-6)


def test_winograd_can_skip_the_padding(device):
    x, weights = whole(1, 16, 5, 6, low=1), ops.constant(with_infinities(whole(16, 16, 3, 3)))
    for engine in winograd_engines(device):
        check(engine, lambda x: ops.conv(x, weights, window((3, 3), before=2), skips_padding=True), x)
