"""The global average pooling of squeeze-and-excitation, which the kernels around it take over."""

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, normal, plan_of, whole, with_outliers
from tests.support.kernel_choices import LARGE, always, assert_symbolic, known_layout_engine
from tests.support.plans import assert_within_limits, names
from vkinfer import ops
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul.tiling import Tiling

POINT = ops.Window((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
PLAIN = always(Tiling(32, 32, 32, 8, 8, 2))


def weights(*shape, dtype=np.float32):
    return ops.constant(whole(*shape, low=-1, high=1, dtype=dtype))


def excitation(channels, dtype=np.float32, pool=ops.mean):
    """Return a function from [batch, channels, height, width] to a factor for each channel."""
    first, second = weights(8, channels, 1, 1, dtype=dtype), weights(channels, 8, 1, 1, dtype=dtype)
    return lambda x: ops.conv(ops.relu(ops.conv(pool(x, [2, 3], keepdims=True), first, POINT)), second, POINT)


def excite(channels, **options):
    factors = excitation(channels, **options)
    return lambda pixels: factors(ops.move_axis(pixels, -1, 1))


def block(channels, stride, dtype=np.float32):
    window, factors = ops.Window((3, 3), (stride, stride), (1, 1), (1, 1), (1, 1)), excitation(channels, dtype)
    expansion, taps = weights(channels, 16, 1, 1, dtype=dtype), weights(channels, 1, 3, 3, dtype=dtype)
    projection = weights(16, channels, 1, 1, dtype=dtype)

    def run(pixels):
        expanded = ops.relu(ops.conv(ops.move_axis(pixels, -1, 1), expansion, POINT))
        x = ops.relu(ops.conv(expanded, taps, window, channels) + 1)
        return ops.move_axis(ops.conv(x * ops.minimum(abs(factors(x)), 1), projection, POINT), 1, -1)

    return run


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        ((1, 3, 5, 40), ["bottleneck"]),
        ((3, 7, 7, 32), ["bottleneck"]),
        ((2, 48, 48, 24), ["reduce", "bottleneck"]),
        ((1, 20, 20, 24), ["reduce", "bottleneck"]),
    ],
    ids=str,
)
def test_the_bottleneck_does_the_last_stage(device, shape, wanted):
    engine, function = make_engine(device, "wide", tuned=PLAIN), excite(shape[-1])
    assert names(plan_of(function, normal(*shape), target=Target(LARGE, tuned=PLAIN))) == wanted
    check(engine, function, normal(*shape), tolerance=1e-5)
    check(engine, function, with_outliers(normal(*shape)), tolerance=1e-5)


def test_a_batch_of_symbolic_size(device):
    assert_symbolic(make_engine(device, "wide", tuned=PLAIN), excite(32), lambda n: [whole(n, 2, 2, 32)])


@pytest.mark.parametrize(
    "pool",
    [
        lambda x, axes, keepdims: ops.reduce("maximum", x, axes, keepdims=keepdims),
        lambda x, axes, keepdims: ops.mean(x * x, axes, keepdims=keepdims),
        lambda x, axes, keepdims: ops.mean(x, axes, keepdims=keepdims) + 1,
        lambda x, axes, keepdims: 9 / ops.reduce("add", abs(x) + 1, axes, keepdims=keepdims),
    ],
    ids=["maximum", "squares", "shifted", "reciprocal"],
)
def test_other_reductions_keep_their_launch(device, pool):
    engine, function, x = make_engine(device, "wide", tuned=PLAIN), excite(32, pool=pool), normal(1, 3, 3, 32)
    assert names(plan_of(function, x, target=engine.target)) == ["reduce", "bottleneck"]
    check(engine, function, x, tolerance=1e-5)


def test_a_mean_that_others_read_is_stored(device):
    factors = excite(32)

    def function(x):
        return factors(x) + ops.mean(ops.move_axis(x, -1, 1), [2, 3], keepdims=True)

    check(make_engine(device, "wide", tuned=PLAIN), function, normal(2, 3, 3, 32), tolerance=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("image", "channels", "stride"), [((1, 56, 56), 96, 1), ((3, 13, 19), 72, 2)], ids=str)
def test_the_depthwise_convolution_sums_its_tiles(device, image, channels, stride, dtype):
    function, x = block(channels, stride, dtype), whole(*image, 16, low=-1, high=1, dtype=dtype)
    plan = plan_of(function, x, target=Target(LARGE, half=True))
    assert names(plan)[:2] == ["expand_depthwise", "bottleneck"]
    assert_within_limits(plan, LARGE)
    check(known_layout_engine(device), function, x, tolerance=4e-3)
