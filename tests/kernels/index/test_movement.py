"""Take, concat and copies against the reference, and grids of more than 65,535 workgroups."""

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, normal, plan_of, whole
from vkinfer import ops

DTYPES = [np.float32, np.float16, np.int64, np.uint8, np.bool_]


@pytest.mark.parametrize("dtype", DTYPES)
def test_take_along_each_axis(device, dtype):
    table = whole(5, 7, 8, dtype=dtype, low=0, high=1 if dtype == np.bool_ else 99)
    for axis in range(3):
        indices = whole(2, 3, dtype=np.int64, low=-5, high=4)
        check(make_engine(device), lambda table, indices, axis=axis: ops.take(table, indices, axis), table, indices)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.int8])
def test_indices_out_of_range_are_clamped(device, dtype):
    limits = np.iinfo(dtype)
    indices = np.array([limits.min, -6, -5, -1, 0, 4, 5, limits.max], dtype)
    (rows,) = check(make_engine(device), ops.take, np.arange(5, dtype=np.float32), indices)
    assert rows.tolist() == [0, 0, 0, 4, 0, 4, 4, 4]


def test_take_from_views_into_an_epilogue(engine):
    def lookup(table, indices, bias):
        rows = ops.take(ops.transpose(table, [1, 0]), ops.flip(indices, [0]))
        return rows + bias, ops.take(table, ops.index_axis(indices, 0, 2), 1)

    check(engine, lookup, normal(8, 11), whole(9, dtype=np.int32), normal(8))


def test_embeddings_in_either_precision(either_precision):
    table = ops.constant(whole(3000, 24, low=-999, high=999))
    check(either_precision, lambda ids: ops.take(table, ids), whole(2, 9, dtype=np.int64, low=0, high=2999))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_parts_that_share_a_word_do_not_overwrite_each_other(device, dtype, axis):
    shapes = [(width, 3) if axis == 0 else (3, width) for width in (4, 1, 3, 5)]
    parts = [whole(*shape, dtype=dtype, low=0) for shape in shapes]
    check(make_engine(device), lambda *parts: ops.concat(parts, axis), *parts)


def test_producers_write_straight_into_a_concatenation(either_precision):
    def joined(a, b, c):
        return ops.concat(
            [ops.matmul(a, b), c * 2, ops.full((9, 3), 7, a.dtype), ops.reduce("add", c, [1], keepdims=True)], 1
        )

    check(either_precision, joined, whole(9, 8), whole(8, 16), whole(9, 4))


def test_concat_of_more_parts_than_bindings(engine):
    parts = [whole(2, 4, seed=seed) for seed in range(40)]
    check(engine, lambda *parts: ops.concat(parts, 1), *parts)


def test_pads_and_windows(device):
    def framed(x):
        return ops.windows(ops.pad(x, [(1, -2), (3, 2)], 7), 1, 3, 2, 2)

    check(make_engine(device), framed, normal(6, 9))


def test_transpose_of_rank_eight(device):
    check(make_engine(device), lambda x: ops.transpose(x, [7, 0, 5, 2, 6, 1, 4, 3]), normal(2, 3, 2, 3, 2, 3, 2, 3))


def test_more_than_65535_workgroups(device):
    engine = make_engine(device, "minimal")
    x = np.resize(whole(1009, dtype=np.uint8, low=0, high=200), 65_537 * 512 + 3)
    (launch,) = plan_of(lambda x: x + 1, x, target=engine.target).launches
    assert launch.grid[0] * launch.grid[1] > 65_535
    check(engine, lambda x: x + 1, x)


def test_every_kernel_folds_its_grid(device):
    engine = make_engine(device, max_groups=(3, 65535, 65535))
    slide = ops.Window((2,), (1,), (1,), (0,), (0,))

    def everything(x, indices):
        pooled = ops.pool("add", ops.reshape(x, (1, -1, 8)), slide)
        wide = ops.cast(x, np.dtype(np.int32))
        sums = ops.reduce("add", x, [1]), ops.reduce("add", wide, [1])
        return ops.softmax(x), ops.take(x, indices), pooled, ops.matmul(wide, ops.slice_axis(wide, 0, 0, 8)), *sums

    operands = whole(3301, 8), whole(3301, dtype=np.int32)
    assert all(launch.grid[1] > 1 for launch in plan_of(everything, *operands, target=engine.target).launches)
    check(engine, everything, *operands, tolerance=1e-5)


@pytest.mark.parametrize(
    ("shape", "order"),
    [((20, 37), (1, 0)), ((3, 36, 9), (0, 2, 1)), ((4, 2, 6, 19), (3, 0, 1, 2)), ((2, 20, 17, 3), (0, 3, 2, 1))],
    ids=str,
)
def test_transposes_whose_tiles_overhang(engine, shape, order):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    check(engine, lambda x, y: ops.transpose(x, order) - y, x, x.transpose(order) * 3)
    check(engine, lambda x: ops.transpose(x, order), x)
