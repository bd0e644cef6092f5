"""Matmuls against the reference. Operands are small whole numbers, so results must be exact."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.graphs import HOPPER, check, make_engine, normal, traced, whole
from vkinfer import ops
from vkinfer.core.dtypes import BFLOAT16
from vkinfer.kernels.matmul import tiling
from vkinfer.kernels.matmul.problem import MatMulProblem

SIZES = [(1, 1, 1), (1, 7, 1), (3, 5, 7), (33, 17, 35), (65, 131, 67), (1, 64, 200), (130, 72, 136), (40, 8, 8)]


class Forced(dict):
    """A `Target.tuned` that gives every tiled matmul one tiling, and counts how often it is asked."""

    def __init__(self, tiles):
        super().__init__()
        self.tiles = tiles
        self.asked = 0

    def get(self, key, default=None):
        if not isinstance(key, MatMulProblem):
            return default
        self.asked += 1
        return self.tiles


def swapped(x):
    return ops.move_axis(x, -1, -2)


def with_weights(weights):
    return lambda a: ops.matmul(a, ops.constant(weights))


def test_ragged_sizes(either_precision):
    for rows, size_k, columns in SIZES:
        check(either_precision, ops.matmul, whole(rows, size_k), whole(size_k, columns, seed=1))


def test_ragged_weights(either_precision):
    for rows, size_k, columns in SIZES:
        check(either_precision, with_weights(whole(size_k, columns, seed=1)), whole(rows, size_k))


def test_every_profile_keeps_float32_accuracy(engine):
    check(engine, ops.matmul, normal(37, 300), normal(300, 44), tolerance=1e-5)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 9, 8), (3, 8, 16)),
        ((2, 3, 9, 8), (8, 16)),
        ((9, 8), (2, 3, 8, 16)),
        ((2, 1, 9, 8), (1, 3, 8, 16)),
        ((3, 5, 7), (3, 7, 9)),
        ((8,), (2, 8, 16)),
        ((2, 9, 7), (7,)),
    ],
)
def test_batches_broadcast(either_precision, left, right):
    check(either_precision, ops.matmul, whole(*left), whole(*right, seed=1))


@pytest.mark.parametrize(("rows", "size_k", "columns"), [(9, 16, 24), (9, 16, 72), (5, 7, 9)])
def test_transposed_operands(either_precision, rows, size_k, columns):
    def matmul(a, b):
        return ops.matmul(swapped(a), swapped(b))

    check(either_precision, matmul, whole(2, size_k, rows), whole(2, columns, size_k, seed=1))


@pytest.mark.parametrize("margin", [1, 8])
def test_nothing_outside_a_slice_reaches_the_result(either_precision, margin):
    def inside(x):
        return ops.pad(x, [(-margin, -margin)] * 2)

    for rows, size_k, columns in [(9, 16, 24), (5, 12, 20), (5, 7, 9)]:
        a, b = (np.pad(x, margin, constant_values=np.nan) for x in (whole(rows, size_k), whole(size_k, columns)))
        check(either_precision, lambda a, b: ops.matmul(inside(a), inside(b)), a, b)


def test_reversed_and_repeated_operands(either_precision):
    def matmul(a, b):
        return ops.matmul(ops.flip(a, [0, 1]), ops.broadcast_to(b, (16, 24)))

    check(either_precision, matmul, whole(9, 16), whole(1, 24))
    check(either_precision, matmul, whole(9, 16), whole(16, 1))


def test_bias_activation_and_residual_follow_the_matmul(either_precision):
    def layer(a, b, bias, residual):
        return ops.relu(ops.matmul(a, b) + bias) * 2 + residual

    for rows, size_k, columns in [(33, 16, 40), (33, 17, 35)]:
        operands = whole(rows, size_k), whole(size_k, columns), whole(columns), whole(rows, columns, seed=1)
        check(either_precision, layer, *operands)


def test_a_long_k_is_split(engine):
    check(engine, lambda a, b: ops.matmul(a, b) + 1, whole(3, 70_004), whole(70_004, 8))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.int32, np.int64, np.uint8])
def test_other_dtypes(device, dtype):
    for rows, size_k, columns in [(9, 16, 24), (5, 7, 9), (2, 8200, 3)]:
        a, b = whole(2, rows, size_k, dtype=dtype), whole(size_k, columns, dtype=dtype)
        check(make_engine(device), ops.matmul, a, b)


def test_more_tiles_than_one_axis_of_the_grid_holds(device):
    engine = make_engine(device, max_groups=(7, 65535, 65535))
    check(engine, ops.matmul, whole(23, 9, 8), whole(23, 8, 16))


def tilings_to_try(coopmat, traits):
    """All that fit and take any operands. A software device compiles those too slowly, and gets small ones."""
    if traits.software and coopmat:
        return [tiling.Tiling(32, 16, 8, 2, 1, 1), tiling.Tiling(16, 16, 32, 2, 2, 2)]
    if traits.software:
        return [tiling.Tiling(16, 32, 4, 8, 4, 1), tiling.Tiling(8, 16, 16, 4, 4, 2)]
    listed = tiling.listed_tilings(coopmat, traits.family)
    return [t for t in listed if t.shader(coopmat) in ("matmul_fma", "matmul_coopmat") and t.fits(coopmat, traits)]


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("coopmat", [False, True], ids=["fma", "coopmat"])
def test_each_tiling(device, coopmat, splits):
    if coopmat and device.traits.matrix_shape is None:
        pytest.skip("the device has no matrix coopmat")
    tilings = tilings_to_try(coopmat, device.traits)
    assert tilings
    window = ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    for tiles in tilings:
        forced = Forced(replace(tiles, splits=splits))
        engine = make_engine(device, half=coopmat, tuned=forced)
        rows, size_k, columns = max(tiles.m, 8) + 3, 3 * tiles.k - 8, tiles.n + 8  # Fewer rows would run as a GEMV.
        try:
            check(engine, with_weights(whole(size_k, columns)), whole(rows, size_k, seed=1))
            check(engine, ops.matmul, whole(2, rows, size_k - 1), whole(2, size_k - 1, columns - 1, seed=1))
            weights = ops.constant(whole(columns, 8, 3, 3))
            check(engine, lambda x, weights=weights: ops.conv(x, weights, window), whole(1, 8, 12, 13))
        except AssertionError as error:
            raise AssertionError(f"{forced.tiles}: {error}") from None
        assert forced.asked >= 3


@pytest.mark.parametrize(
    "tiles",
    [t for t in tiling.listed_tilings(True, HOPPER) if t.coopmat_regs],
    ids=lambda tiles: f"{tiles.m}x{tiles.n}",
)
@pytest.mark.parametrize(("size_k", "splits"), [(128, 1), (328, 1), (328, 3)])
@pytest.mark.parametrize("more_columns", [12, 24])  # Rows of whole quads, and of whole chunks.
def test_each_coopmat_regs_tiling(device, tiles, size_k, splits, more_columns):
    if not (device.traits.known_fragments and tiles.fits(True, device.traits)):
        pytest.skip("the device's fragment layout is not the known one")
    engine = make_engine(device, half=True, tuned=Forced(replace(tiles, splits=splits)))
    rows, columns = 2 * tiles.m + 35, tiles.n + more_columns
    weights, filters = whole(size_k, columns), ops.constant(whole(columns, 16, 3, 3, low=-1, high=1))
    window = ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))

    def layer(a, bias, residual):
        return ops.relu(with_weights(weights)(a) + bias) + residual

    check(engine, layer, whole(rows, size_k, seed=1), whole(columns), whole(rows, columns))
    check(engine, lambda a, b: ops.matmul(a, swapped(b)), whole(2, rows, size_k), whole(2, 37, size_k))
    check(engine, lambda x: ops.conv(x, filters, window), whole(2, 16, 12, 13))
    matmul, halves = with_weights(weights.astype(np.float16)), whole(rows, size_k, dtype=np.float16)
    check(engine, matmul, halves)
    for before in (4, 8):  # Written straight into a wider tensor, off and on a chunk's boundary.
        edge = whole(rows, before, dtype=np.float16)
        check(engine, lambda a, edge: ops.concat([edge, matmul(a), edge], 1), halves, edge)


def test_a_float16_result_is_one_of_the_two_nearest_to_its_sum(device):
    a, b = whole(40, 64, dtype=np.float16, low=0, high=40), whole(64, 48, dtype=np.float16, low=-10, high=40)
    (result,) = traced(make_engine(device), with_weights(b))(a)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    assert np.any(exact.astype(np.float16) != exact)
    assert np.all(np.abs(result - exact) < np.spacing(np.abs(result)))
