"""Jobs that the kernel after them absorbs."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.graphs import HOPPER, check, make_engine, normal, plan_of, whole, with_outliers
from tests.support.kernel_choices import LARGE, always, assert_symbolic, known_layout_engine
from tests.support.plans import assert_within_limits, names
from vkinfer import ops
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul import expand_depthwise
from vkinfer.kernels.matmul.tiling import StreamTiling, Tiling, listed_tilings

HALF, FLOAT = np.dtype("f2"), np.dtype("f4")
STREAM = next(tiles for tiles in listed_tilings(True, HOPPER) if isinstance(tiles, StreamTiling))
PLAIN = Tiling(32, 32, 32, 8, 8, 2)


def weights(*shape, seed=0):
    return ops.constant(whole(*shape, seed=seed, low=-1, high=1))


@pytest.fixture(params=["fma", "split", "coopmat", "stream"])
def matmul_engine(request, device):
    """An engine for each matmul shader that takes a prologue."""
    if request.param == "stream":
        return known_layout_engine(device, always(STREAM))
    if request.param != "coopmat":
        return make_engine(device, "wide", tuned=always(replace(PLAIN, splits=1 + (request.param == "split"))))
    if not device.traits.matrix_shape:
        pytest.skip("the device has no cooperative matrices")
    return make_engine(device, "wide", half=True, tuned=always(Tiling(64, 32, 64, 2, 1, 1)))


def assert_absorbed(engine, function, *arrays):
    assert "map" not in names(plan_of(function, *arrays, target=engine.target))
    check(engine, function, *arrays)


def test_a_batch_norm_and_its_activation_before_a_matmul(matmul_engine):
    def layer(x):  # The shift would make the padding of K one, and the last column is of zeros times infinities.
        scaled = ops.relu(ops.cast(ops.slice_axis(x, 1, 8, 80), FLOAT) * weights(72) + 1)
        return ops.relu(ops.matmul(scaled, weights(72, 44)) + weights(44))

    x = whole(77, 96, dtype=HALF)
    x[3, 79], x[5, 80], x[6, 7] = np.inf, np.nan, np.nan
    assert_absorbed(matmul_engine, layer, x)


def test_factors_that_differ_between_images(matmul_engine):
    def layer(x, factors):
        return ops.matmul(ops.cast(x, FLOAT) * factors, weights(40, 24))

    assert_absorbed(matmul_engine, layer, whole(3, 49, 40, dtype=HALF), whole(3, 1, 40))


def test_a_prologue_with_symbolic_rows(matmul_engine):
    scales, b = weights(64), weights(64, 32)
    assert_symbolic(
        matmul_engine,
        lambda x: ops.matmul(ops.cast(x, FLOAT) * scales, b),
        lambda length: [whole(length + 40, 64, dtype=HALF)],
    )


def test_a_prologue_that_overflows_float16_falls_back(device):
    engine = make_engine(device, "wide", half=True)
    x = whole(64, 64, dtype=HALF) * 1024
    check(engine, lambda x: ops.matmul(ops.cast(x, FLOAT) * 64, weights(64, 32)) / 4096, x)


def test_ops_stay_apart_if_they_are_read_twice_or_repeated_often():
    def launches(function, rows):
        return names(
            plan_of(
                function,
                np.broadcast_to(FLOAT.type(0), (rows, 64)),
                target=Target(replace(LARGE, bfloat16_matrices=False)),
            )
        )

    assert launches(lambda x: ops.matmul(ops.relu(x), weights(64, 32)), 100_000) == ["matmul"]
    assert launches(lambda x: ops.matmul(ops.relu(x), weights(64, 4096)), 100_000) == ["map", "matmul"]
    assert launches(lambda x: ops.matmul(y := ops.relu(x), weights(64, 64)) + y, 100) == ["map", "matmul"]


def residual_block(norm, keeps):
    b, bias, scales = weights(256, 200), weights(200), weights(200, seed=1)

    def block(x, residual):
        y = ops.matmul(x, b) + bias + residual
        normal = norm(y) * scales + bias
        return ops.reduce("maximum", normal, [0]) + (ops.reduce("maximum", y, [0]) if keeps else 0)

    return block


NORMS = {
    "layer_norm": lambda y: ops.normalize(y, -1, 1e-5),
    "rms_norm": lambda y: ops.normalize(y, -1, 1e-5, center=False),
    "softmax": ops.softmax,
}


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_adds_the_splits_of_a_matmul(device, norm, keeps):
    engine, block = (
        make_engine(device, "wide", tuned=always(replace(PLAIN, splits=4))),
        residual_block(NORMS[norm], keeps),
    )
    operands = normal(37, 256), normal(37, 200)
    plan = plan_of(block, *operands, target=engine.target)
    assert names(plan)[:2] == ["matmul", norm]
    assert_within_limits(plan, engine.target.traits)
    check(engine, block, *operands, tolerance=1e-5)


def test_a_group_norm_adds_the_splits_of_a_convolution(device):
    def block(pixels):
        y = ops.conv(ops.move_axis(pixels, -1, 1), weights(24, 32, 3, 3), ops.Window((3, 3), *[(1, 1)] * 4))
        normal = ops.reshape(ops.normalize(ops.reshape(y, (2, 3, -1)), 2, 1e-5), y.shape)
        return [ops.reduce("maximum", x, [2, 3]) for x in (normal, y)]

    engine, pixels = make_engine(device, "wide", tuned=always(replace(PLAIN, splits=3))), normal(2, 6, 5, 32)
    assert names(plan_of(block, pixels, target=engine.target)) == ["conv", "layer_norm", "reduce", "reduce"]
    check(engine, block, pixels, tolerance=1e-5)


def test_layers_that_each_keep_their_residual(device):
    def layers(x):
        for seed in range(3):
            x = x + ops.matmul(ops.normalize(x, -1, 1e-5) * weights(128, seed=seed), weights(128, 128, seed=seed) / 8)
        return x

    engine, x = make_engine(device, "wide", tuned=always(replace(PLAIN, splits=2))), normal(50, 128)
    assert names(plan_of(layers, x, target=engine.target)) == ["layer_norm", "matmul"] * 3 + ["reduce"]
    check(engine, layers, x, tolerance=1e-5)


def inverted_residual(size_k, channels, side, stride, before, after):
    point = ops.Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
    window = ops.Window((side, side), (stride, stride), (1, 1), (before, before), (after, after))
    expansion, taps, bias = weights(channels, size_k, 1, 1), weights(channels, 1, side, side), weights(channels, 1, 1)

    def block(x):  # The bias would make the padding other than zero.
        expanded = ops.minimum(ops.relu(ops.conv(ops.move_axis(x, -1, 1), expansion, point) + bias + 1), 6)
        return ops.move_axis(ops.relu(ops.conv(expanded, taps, window, channels) + bias), 1, -1)

    return block


@pytest.mark.parametrize(
    ("size_k", "channels", "side", "stride", "fused"),
    [(16, 96, 3, 2, True), (192, 64, 5, 1, True), (256, 64, 3, 1, False), (16, 36, 3, 1, False), (16, 96, 7, 1, False)],
)
def test_which_expansions_join_their_depthwise_convolution(size_k, channels, side, stride, fused):
    block, image = inverted_residual(size_k, channels, side, stride, 1, 1), whole(1, 28, 28, size_k)
    plan = plan_of(block, image, target=Target(LARGE, half=True))
    assert (names(plan) == [expand_depthwise.SHADER]) == fused
    assert_within_limits(plan, LARGE)


@pytest.mark.parametrize("units", [1, 1000])
@pytest.mark.parametrize(
    ("image", "sizes"),
    [
        ((2, 28, 27), (24, 144, 3, 1, 1, 1)),
        ((1, 31, 45), (16, 40, 5, 1, 2, 2)),
        ((3, 14, 14), (112, 72, 5, 2, 1, 2)),
        ((1, 32, 30), (40, 32, 3, 2, 0, 1)),
        ((1, 7, 7), (192, 64, 5, 1, 2, 2)),
    ],
)
def test_expansion_and_depthwise_convolution(device, image, sizes, units):
    engine, block = known_layout_engine(device, compute_units=units), inverted_residual(*sizes)
    x = whole(*image, sizes[0], low=-1, high=1)
    assert names(plan_of(block, x, target=engine.target)) == [expand_depthwise.SHADER]
    check(engine, block, x)
    check(engine, block, with_outliers(x))


def test_expansion_of_images_of_symbolic_size(device):
    block = inverted_residual(16, 64, 3, 2, 1, 1)
    assert_symbolic(known_layout_engine(device), block, lambda length: [whole(1, length + 9, 20, 16, low=-1, high=1)])


def whole_block(size_k, channels, filters, stride, residual):
    before, projection, bias = (
        inverted_residual(size_k, channels, 3, stride, 1, 1),
        weights(channels, filters),
        weights(filters),
    )

    def block(x):
        y = ops.matmul(ops.minimum(before(x), 5), projection) + bias
        return y + x if residual else y

    return block


@pytest.mark.parametrize(
    ("image", "sizes"),
    [
        ((2, 9, 7), (24, 144, 24, 1, True)),
        ((1, 13, 18), (16, 96, 20, 2, False)),
        ((1, 6, 5), (64, 256, 60, 1, False)),
        ((1, 4, 5), (40, 232, 40, 1, True)),
    ],
)
def test_a_whole_inverted_residual_block(device, image, sizes):
    block, x = whole_block(*sizes), whole(*image, sizes[0], low=-1, high=1)
    plan = plan_of(block, x, target=Target(LARGE, half=True))
    assert names(plan) == ["inverted_residual"]
    assert_within_limits(plan, LARGE)
    check(known_layout_engine(device), block, x)
    check(known_layout_engine(device), block, with_outliers(x))


@pytest.mark.parametrize(("image", "sizes"), [((32, 28, 28), (32, 192, 32)), ((1, 7, 7), (160, 960, 160))], ids=str)
def test_many_pixels_or_many_weights_leave_the_projection_apart(image, sizes):
    plan = plan_of(whole_block(*sizes, 1, True), whole(*image, sizes[0]), target=Target(LARGE, half=True))
    assert names(plan)[:2] == [expand_depthwise.SHADER, "matmul"]


def squeeze_and_excitation(channels, hidden, columns):
    first, second = weights(channels, hidden), weights(hidden, columns)
    biases = weights(hidden), weights(columns)
    return lambda x: ops.minimum(ops.matmul(ops.relu(ops.matmul(x, first) + biases[0]), second) + biases[1], 40)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    ("rows", "sizes"), [(20, (32, 8, 32)), (33, (144, 6, 148)), (17, (672, 28, 672)), (32, (1152, 48, 1152))]
)
def test_two_matmuls_with_a_narrow_layer_between(device, rows, sizes, half):
    if sizes[0] > 256 and device.traits.max_threads < 1024:
        pytest.skip("the device's workgroups are too small to hold this layer's weights")
    tiles = Tiling(64, 32, 64, 2, 1, 1) if half and device.traits.matrix_shape else PLAIN
    engine, block = (
        make_engine(device, "wide", half=half, tuned=always(tiles), packed_float16=False),
        squeeze_and_excitation(*sizes),
    )
    x = whole(rows, sizes[0], low=-1, high=1)
    assert names(plan_of(block, x, target=engine.target)) == ["bottleneck"]
    check(engine, block, x)
    check(engine, block, with_outliers(x))


@pytest.mark.parametrize(("rows", "hidden"), [(32, 128), (100_000, 16)])
def test_a_wide_layer_or_many_rows_keep_two_matmuls(rows, hidden):
    x = np.broadcast_to(FLOAT.type(0), (rows, 256))
    assert "bottleneck" not in names(plan_of(squeeze_and_excitation(256, hidden, 256), x, target=Target(LARGE)))


def gated_unit(size_k, columns, swapped=False):
    b, bias = weights(size_k, 2 * columns), weights(2 * columns)

    def unit(x, residual):
        left, right = ops.split(ops.matmul(x, b) + bias, [columns, columns], 1)
        return (
            ops.minimum(ops.relu(left), 2) * right if swapped else left * ops.minimum(ops.relu(right), 2)
        ) + residual

    return unit


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    "tiles", [Tiling(128, 256, 64, 1, 8, 1, coopmat_regs=True), Tiling(96, 128, 64, 1, 4, 1, coopmat_regs=True)]
)
def test_a_matmul_gates_one_half_of_its_columns_by_the_other(device, tiles, swapped):
    unit, operands = gated_unit(200, 172, swapped), (whole(150, 200, low=-1, high=1), whole(150, 172))
    assert names(plan_of(unit, *operands, target=Target(LARGE, half=True, tuned=always(tiles)))) == ["matmul"]
    check(known_layout_engine(device, always(tiles)), unit, *operands)


REDUCED = {
    "squares": lambda x, y: x * x,
    "products": lambda x, y: x * y,
    "deviations": lambda x, y: abs(x - ops.slice_axis(y, 0, 0, 1)) + 1,
    "comparisons": lambda x, y: ops.cast(x < y, FLOAT),
}


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("function", ["add", "minimum"])
@pytest.mark.parametrize("case", REDUCED)
def test_elementwise_ops_before_a_reduction(device, case, function, axis):
    def total(x, y):
        return ops.reduce(function, REDUCED[case](x, y), [axis]) * 2

    arrays = with_outliers(whole(3, 37, 20)), whole(3, 37, 20, seed=1)
    assert_absorbed(make_engine(device, "wide"), total, *arrays)


@pytest.mark.parametrize(("shape", "axis"), [((5, 31), 1), ((9, 7), 0), ((70001,), 0)], ids=str)
def test_a_ragged_reduction_counts_only_its_own_elements(device, shape, axis):
    engine, x = make_engine(device, "wide"), whole(*shape)
    assert_absorbed(engine, lambda x: ops.reduce("add", x * x + 1, [axis]), x)
    check(engine, lambda x, y: ops.reduce("add", x * y + 1, [axis]), x, whole(*shape, seed=1))


def test_a_reduction_of_products_with_symbolic_sizes(device):
    def total(x, y):
        return ops.reduce("add", x * y + 1, [0])

    assert_symbolic(make_engine(device, "wide"), total, lambda n: [whole(n, 8), whole(n, 1, seed=1)], 0)


def stem_and_depthwise(stride):
    first, second = (ops.Window((3, 3), (step, step), (1, 1), (1, 1), (1, 1)) for step in (2, stride))
    filters, taps, bias = weights(40, 3, 3, 3), weights(40, 1, 3, 3), weights(40, 1, 1)

    def block(x):
        features = ops.minimum(ops.relu(ops.conv(x, filters, first) + bias + 1), 6)
        return ops.move_axis(ops.relu(ops.conv(features, taps, second, 40) + bias), 1, -1)

    return block


@pytest.mark.parametrize("stride", [1, 2])
def test_a_stem_joins_its_depthwise_convolution(device, stride):
    engine, block = known_layout_engine(device), stem_and_depthwise(stride)
    image = with_outliers(whole(2, 3, 37, 22))
    assert names(plan_of(block, image, target=engine.target)) == ["expand_depthwise"]
    check(engine, block, image)
    check(engine, block, whole(1, 3, 9, 9) * 65536)


def test_a_stem_with_symbolic_sizes(device):
    engine, block = known_layout_engine(device), stem_and_depthwise(1)
    assert_symbolic(engine, block, lambda length: [whole(2, 3, length + 20, 18)], lengths=(9, 10, 11, 12, 17))
