"""Matmuls and convolutions with a short K, from registers. Whole numbers keep their sums exact."""

import numpy as np
import pytest

from tests.support.graphs import HOPPER, check, plan_of, whole, with_outliers
from tests.support.kernel_choices import LARGE, always, assert_symbolic, known_layout_engine, shaders
from vkinfer import ops
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul.tiling import StreamTiling, listed_tilings

TILINGS = [tiles for tiles in listed_tilings(True, HOPPER) if isinstance(tiles, StreamTiling)]
LONGEST = max(TILINGS, key=lambda tiles: tiles.k)


def weights(*shape):
    return ops.constant(whole(*shape, low=-1, high=1))


def test_it_is_chosen_for_many_rows_of_a_short_k():
    def chosen(size_k):
        x = np.broadcast_to(np.float32(0), (100_000, size_k))
        return shaders(plan_of(lambda x: ops.matmul(x, weights(size_k, 256)), x, target=Target(LARGE, half=True)))

    assert chosen(32) == ["matmul_stream"] != chosen(512)


@pytest.mark.parametrize("tiles", TILINGS, ids=lambda tiles: f"{tiles.m}-{tiles.n}-{tiles.workers_n}")
def test_each_tiling(device, tiles):
    rows, columns, size_k = 2 * tiles.m + 21, tiles.n + 40, tiles.k - 8

    def layer(x, residual):
        return ops.relu(ops.matmul(x, weights(size_k, columns)) + weights(columns)) + residual

    engine, operands = known_layout_engine(device, always(tiles)), (whole(rows, size_k), whole(rows, columns))
    assert shaders(plan_of(layer, *operands, target=engine.target)) == ["matmul_stream"]
    check(engine, layer, *operands)
    check(engine, lambda *xs: layer(*(ops.cast(x, np.dtype("f4")) for x in xs)), *(x.astype("f2") for x in operands))


@pytest.mark.parametrize(("size_k", "columns"), [(8, 1), (24, 7), (32, 36), (72, 64)])
def test_ragged_sizes_and_outliers(device, size_k, columns):
    engine, b = known_layout_engine(device, always(LONGEST)), weights(size_k, columns)
    check(engine, lambda x: ops.matmul(x, b), with_outliers(whole(45, size_k)))
    check(engine, lambda x: ops.matmul(x, ops.cast(b, x.dtype)), whole(45, size_k, dtype=np.float16))


@pytest.mark.parametrize(
    ("channels", "side", "stride", "groups"), [(3, 7, 2, 1), (3, 3, 2, 1), (16, 3, 1, 1), (64, 1, 2, 2)]
)
def test_convolutions(device, channels, side, stride, groups):
    window = ops.Window((side, side), (stride, stride), (1, 1), (side // 2,) * 2, (side // 2,) * 2)
    filters = weights(64, channels // groups, side, side)
    image = with_outliers(whole(2, channels, 18, 22))
    check(known_layout_engine(device, always(LONGEST)), lambda x: ops.conv(x, filters, window, groups), image)


@pytest.mark.parametrize("tiles", [LONGEST, listed_tilings(True, HOPPER)[0]], ids=["stream", "coopmat"])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(
    ("channels", "window"),
    [
        (3, ops.Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))),
        (3, ops.Window((4, 4), (4, 4), (1, 1), (0, 0), (0, 0))),
        (1, ops.Window((3, 2), (1, 2), (2, 3), (2, 0), (0, 1))),
        (1, ops.Window((10,), (5,), (1,), (3,), (3,))),
        (2, ops.Window((2, 3, 3), (1, 2, 2), (1, 1, 1), (1, 1, 1), (0, 1, 1))),
    ],
)
def test_a_stem_gathers_its_windows_without_a_copy(device, tiles, dtype, channels, window):
    filters = ops.cast(weights(40, channels, *window.size), np.dtype(dtype))

    def stem(x):
        return ops.move_axis(ops.conv(x, filters, window), 1, -1)

    image = with_outliers(whole(2, channels, *(19, 13, 6)[: len(window.size)], dtype=dtype))
    engine = known_layout_engine(device, always(tiles))
    assert shaders(plan_of(stem, image, target=engine.target)) == [tiles.shader(True)]
    check(engine, stem, image)


def test_a_stem_reports_pixels_that_float16_cannot_hold(device):
    filters, window = weights(32, 3, 3, 3), ops.Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))
    check(known_layout_engine(device), lambda x: ops.conv(x, filters, window), whole(1, 3, 16, 16) * 65536)


def test_symbolic_rows(device):
    engine, b = known_layout_engine(device, always(LONGEST)), weights(40, 48)
    assert_symbolic(engine, lambda x: ops.matmul(x, b), lambda length: [whole(length + 40, 40)])
