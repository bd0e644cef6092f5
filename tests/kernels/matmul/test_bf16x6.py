"""float32 on matrix units, from pieces of each operand. It must have float32's error and range."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.graphs import HOPPER, check, make_engine, normal, plan_of, traced, whole, with_outliers
from tests.support.kernel_choices import LARGE, always, assert_symbolic, shaders
from vkinfer import ops
from vkinfer.core.families import load_family
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul import tiling

TILINGS = [tiles for tiles in tiling.listed_tilings(False, HOPPER) if isinstance(tiles, tiling.Bf16x6Tiling)]
NARROW = min((t for t in TILINGS if isinstance(t, tiling.F16x3Tiling)), key=lambda tiles: tiles.m * tiles.n)


def engine_for(device, tiles):
    if not tiles.fits(False, device.traits):
        pytest.skip("the device has no cooperative matrices of bfloat16")
    return make_engine(device, tuned=always(tiles))


@pytest.mark.parametrize(
    ("changes", "rows", "expected"),
    [
        ({}, 2048, ["split_b", "matmul_f16x3"]),
        ({}, 192, ["matmul_bf16x6"]),  # B's pieces would take far more memory than the activations.
        ({"bfloat16_matrices": False}, 2048, ["matmul_fma"]),
        ({"family": load_family("nvidia")}, 2048, ["matmul_fma"]),
    ],
)
def test_it_is_chosen_only_where_it_is_faster(changes, rows, expected):
    b = np.zeros((2048, 2048), np.float32)
    chosen = shaders(plan_of(ops.matmul, b[:rows], b, target=Target(replace(LARGE, **changes))))
    assert chosen[: len(expected)] == expected


@pytest.fixture(params=[TILINGS[0], NARROW], ids=["bf16x6", "f16x3"])
def pieces_engine(request, device):
    return engine_for(device, request.param)


@pytest.mark.parametrize("tiles", TILINGS, ids=lambda t: f"{t.shader(False)}-{t.m}-{t.n}-{t.k}-{t.k_slices}")
def test_each_tiling(device, tiles):
    rows, columns, size_k = tiles.m + 35, tiles.n + 12, 5 * tiles.k + 4
    batches = 1 if isinstance(tiles, tiling.F16x3Tiling) else 2
    operands = normal(batches, rows, size_k), normal(batches, size_k, columns), normal(columns)
    for splits in (1, 3):
        engine = engine_for(device, replace(tiles, splits=splits))
        check(engine, lambda a, b, bias: ops.matmul(a, b) + bias, *operands, tolerance=2e-6)
    filters, window = ops.constant(whole(columns, 6, 3, 3)), ops.Window((3, 3), (2, 1), (1, 1), (1, 1), (1, 1))
    check(engine_for(device, tiles), lambda x: ops.conv(x, filters, window), with_outliers(whole(2, 6, 12, 13)))


def test_a_product_with_one_term_is_exact_for_an_identity(pieces_engine):
    x = normal(70, 64) * np.exp2(whole(70, 64, low=-90, high=120))
    check(pieces_engine, ops.matmul, x, np.eye(64, dtype=np.float32))


@pytest.mark.parametrize("signs", ["mixed", "positive"])
@pytest.mark.parametrize("spread", [0, 80])
def test_long_sums_are_as_close_as_those_of_plain_arithmetic(device, pieces_engine, signs, spread):
    scales = np.exp2(whole(8192, low=-spread, high=spread))
    a, b = normal(64, 8192) * scales, normal(8192, 64) / scales[:, None]
    a, b = (a, b) if signs == "mixed" else (abs(a), abs(b))
    exact, plain = a.astype(np.float64) @ b, make_engine(device, tuned=always(tiling.listed_tilings(False, HOPPER)[0]))
    ours, theirs = (np.linalg.norm(traced(engine, ops.matmul)(a, b)[0] - exact) for engine in (pieces_engine, plain))
    assert ours <= theirs


def assert_each_result_is_close(engine, a, b):
    """Each must be within a few roundings of the sum of its terms' sizes, however small that is beside the others."""
    a64, b64 = a.astype(np.float64), b.astype(np.float64)
    errors = abs(traced(engine, ops.matmul)(a, b)[0] - a64 @ b64)
    assert (errors <= 2.0**-21 * (abs(a64) @ abs(b64))).all()


@pytest.mark.parametrize("exponent", [-100, -30, -22, -12, 0, 6, 30, 100])
@pytest.mark.parametrize("part", ["all", "row", "tile", "element"])
@pytest.mark.parametrize("left", [True, False])
def test_numbers_of_another_scale_keep_their_digits(device, left, part, exponent):
    """Each part of one operand is scaled, and is all that some of the results depend on."""
    scaled, other = normal(40, 192), normal(40, 192, seed=1)
    rows, ks = {"all": np.s_[:, :], "row": np.s_[7, :], "tile": np.s_[:, 64:96], "element": np.s_[7, 170:171]}[part]
    scaled[rows, ks] *= np.float32(2.0**exponent)
    kept = other[:9, ks].copy()
    other[:9] = 0
    other[:9, ks] = kept
    a, b = (scaled, other) if left else (other, scaled)
    assert_each_result_is_close(engine_for(device, NARROW), a, np.ascontiguousarray(b.T))


def test_one_hot_matrices_select_exactly(device):
    table, one_hot = normal(160, 160), np.eye(160, dtype=np.float32)[np.random.default_rng(0).permutation(160)[:40]]
    check(engine_for(device, NARROW), ops.matmul, one_hot, table)
    check(engine_for(device, NARROW), ops.matmul, table[:40], np.ascontiguousarray(one_hot.T))


def test_ordinary_numbers_take_three_products(device):
    """Only those read B's pieces, which round its last bit. Six products of a power of two are exact."""
    a, b = normal(32, 96), normal(96, 64)
    a[0] = np.arange(96) == 80
    errors = traced(engine_for(device, NARROW), ops.matmul)(a, b)[0][0] - b[80]
    assert errors.any()
    assert (abs(errors) <= np.spacing(abs(b[80]))).all()


def test_columns_beside_a_slice_of_b_are_not_read(device):
    def product(a, b):
        return ops.matmul(a, ops.slice_axis(b, 1, 0, 42))

    b = normal(70, 48)
    b[:, 42:] = np.nan
    check(engine_for(device, NARROW), product, normal(50, 70), b, tolerance=2e-6)


def test_three_products_with_symbolic_rows(device):
    b = ops.constant(normal(72, 40))
    assert_symbolic(engine_for(device, NARROW), lambda x: ops.matmul(x, b), lambda n: [normal(n + 40, 72)], 2e-6)


def test_infinities_and_nan(pieces_engine):
    a, b = whole(40, 64), whole(64, 36, seed=1)
    (result,) = check(pieces_engine, ops.matmul, with_outliers(a), b)
    assert np.isinf(result[0]).any()
    assert np.isinf(check(pieces_engine, ops.matmul, a, with_outliers(b))[0][:, 0]).any()
