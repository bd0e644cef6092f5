"""float32 on matrix units, from three bfloat16 pieces of each operand. It must have float32's error and range."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.graphs import HOPPER, check, make_engine, normal, plan_of, traced, whole, with_outliers
from tests.support.kernel_choices import LARGE, always, shaders
from vkinfer import ops
from vkinfer.core.families import load_family
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul import tiling

TILINGS = [tiles for tiles in tiling.listed_tilings(False, HOPPER) if isinstance(tiles, tiling.Bf16x6Tiling)]


def engine_for(device, tiles=TILINGS[0]):
    if not tiles.fits(False, device.traits):
        pytest.skip("the device has no cooperative matrices of bfloat16")
    return make_engine(device, tuned=always(tiles))


@pytest.mark.parametrize(
    ("changes", "shader"),
    [
        ({}, "matmul_bf16x6"),
        ({"bfloat16_matrices": False}, "matmul_fma"),
        ({"family": load_family("nvidia")}, "matmul_fma"),
    ],
)
def test_it_is_chosen_only_where_it_is_faster(changes, shader):
    square = np.zeros((2048, 2048), np.float32)
    assert shaders(plan_of(ops.matmul, square, square, target=Target(replace(LARGE, **changes)))) == [shader]


@pytest.mark.parametrize("tiles", TILINGS, ids=lambda tiles: "-".join(map(str, list(vars(tiles).values())[:6])))
def test_each_tiling(device, tiles):
    rows, columns, size_k = tiles.m + 35, tiles.n + 12, 5 * tiles.k + 4
    operands = normal(2, rows, size_k), normal(2, size_k, columns), normal(columns)
    for splits in (1, 3):
        engine = engine_for(device, replace(tiles, splits=splits))
        check(engine, lambda a, b, bias: ops.matmul(a, b) + bias, *operands, tolerance=2e-6)
    filters, window = ops.constant(whole(columns, 6, 3, 3)), ops.Window((3, 3), (2, 1), (1, 1), (1, 1), (1, 1))
    check(engine_for(device, tiles), lambda x: ops.conv(x, filters, window), with_outliers(whole(2, 6, 12, 13)))


def test_a_product_with_one_term_is_exact_for_an_identity(device):
    x = normal(70, 64) * np.exp2(whole(70, 64, low=-90, high=120))
    check(engine_for(device), ops.matmul, x, np.eye(64, dtype=np.float32))


@pytest.mark.parametrize("signs", ["mixed", "positive"])
@pytest.mark.parametrize("spread", [0, 80])
def test_long_sums_are_as_close_as_those_of_plain_arithmetic(device, signs, spread):
    scales = np.exp2(whole(8192, low=-spread, high=spread))
    a, b = normal(64, 8192) * scales, normal(8192, 64) / scales[:, None]
    a, b = (a, b) if signs == "mixed" else (abs(a), abs(b))
    exact, plain = a.astype(np.float64) @ b, make_engine(device, tuned=always(tiling.listed_tilings(False, HOPPER)[0]))
    ours, theirs = (
        np.linalg.norm(traced(engine, ops.matmul)(a, b)[0] - exact) for engine in (engine_for(device), plain)
    )
    assert ours <= theirs


def test_infinities_and_nan(device):
    a, b = whole(40, 64), whole(64, 36, seed=1)
    (result,) = check(engine_for(device), ops.matmul, with_outliers(a), b)
    assert np.isinf(result[0]).any()
    assert np.isinf(check(engine_for(device), ops.matmul, a, with_outliers(b))[0][:, 0]).any()
