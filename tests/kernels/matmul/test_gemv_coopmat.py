"""GEMV of quantised weights on cooperative matrices."""

from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.matmul.test_k_quants import linear
from tests.support.graphs import Counted, check, normal, plan_of, whole
from tests.support.kernel_choices import LARGE, always, known_layout_engine, shaders
from vkinfer import ops
from vkinfer.kernels.base.task import Float32Fallback, Target
from vkinfer.kernels.matmul.gemv_configs import CoopmatConfig
from vkinfer.ops.blocks.gguf_packing import REPACKINGS
from vkinfer.ops.packed import PackedMatMul

SMALL = CoopmatConfig(128, 64)


def engine_for(device, config=SMALL):
    return known_layout_engine(device, always(config))


def check_kernel(engine, function, *arrays, tolerance=2e-3):
    assert set(shaders(plan_of(function, *arrays, target=engine.target))) == {"gemv_coopmat"}
    return check(engine, function, *arrays, tolerance=tolerance)[0]


@pytest.mark.parametrize(
    ("target", "shader"),
    [
        (Target(LARGE, half=True), "gemv_coopmat"),
        (Target(LARGE), "gemv"),
        (Target(replace(LARGE, known_fragments=False), half=True), "gemv"),
    ],
)
def test_it_is_chosen_in_float16_precision(target, shader):
    assert shaders(plan_of(linear("Q4_K", 4096, 4096), whole(1, 4096), target=target)) == [shader]


@pytest.mark.parametrize("kind", REPACKINGS)
def test_each_format_of_gguf(device, kind):
    check_kernel(engine_for(device), linear(kind, 54, 1280), whole(3, 1280, low=-1, high=1))


@pytest.mark.parametrize(("bits", "block", "fields"), [(4, 16, 2), (4, 128, 1), (8, 64, 2), (2, 32, 1)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_float_scales_and_zero_points(device, bits, block, fields, dtype):
    values = ops.constant(whole(37, 384 * bits // 8, dtype=np.uint8, low=0, high=255))
    scales = ops.constant(whole(37, 384 // block, fields, dtype=dtype) / 4)
    check_kernel(engine_for(device), lambda x: PackedMatMul(bits, block).of(x, values, scales), whole(1, 384))


def gated(down, inner, hidden):
    gate, up = linear("Q4_0", inner, hidden), linear("Q5_0", inner, hidden)
    return lambda x: down(gate(x) * up(x))


@pytest.mark.parametrize("sizes", [(128, 32), (256, 128), (512, 256)])
@pytest.mark.parametrize("rows", [1, 2, 4])
def test_prologues_and_an_epilogue(device, sizes, rows):
    engine, matmul, x = engine_for(device, CoopmatConfig(*sizes)), linear("Q4_0", 76, 2368), normal(rows, 2368)
    gain, shift = ops.constant(normal(2368)), ops.constant(normal(2368, seed=1))

    def normalised(x, residual):
        return matmul(ops.normalize(x, -1, 1e-5, center=rows > 1) * gain + shift) + residual

    check_kernel(engine, normalised, x + 1, normal(rows, 76), tolerance=3e-3)
    check_kernel(engine, gated(matmul, 2368, 2048), normal(rows, 2048) / 16, tolerance=5e-3)


def test_a_gating_past_the_range_of_float16_is_repeated_in_float32(device):
    function, x = gated(linear("Q4_0", 20, 512), 512, 512), whole(1, 512) * 30
    engine = known_layout_engine(device)
    assert np.isfinite(check_kernel(engine, function, x, tolerance=5e-3)).all()
    assert engine.target.fallback != Float32Fallback()


def test_any_number_of_rows(device):
    matmul = linear("Q6_K", 20, 512)
    run = Counted(known_layout_engine(device), matmul)
    for rows in (1, 2, 3, 4, 7, 9):
        run.check(whole(rows, 512), tolerance=2e-3)
