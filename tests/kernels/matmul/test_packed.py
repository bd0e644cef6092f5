"""Matmuls with packed quantised weights. Whole numbers, and scales that are powers of two, make the sums exact."""

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, plan_of, whole
from tests.support.kernel_choices import LARGE, always, assert_symbolic, shaders
from tests.support.plans import arena_bytes, assert_within_limits, constant_storages
from vkinfer import ops
from vkinfer.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from vkinfer.core.graph import apply, digest, placeholder
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul import tiling
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.prologue_matmul import PrologueMatMul

# Bits, block, whether there are zero points, and the scales' dtype.
FORMATS = [
    (4, 32, False, FLOAT32),
    (4, 16, True, FLOAT16),
    (4, 24, False, FLOAT16),
    (8, 64, True, FLOAT32),
    (8, 256, False, BFLOAT16),
    (8, 16, False, FLOAT16),
    (2, 16, True, FLOAT16),
]


def weights(size_k, columns, bits=4, block=32, zeros=False, dtype=FLOAT32):
    blocks = -(-size_k // block)
    quantized = whole(columns, blocks * block * bits // 8, dtype=np.uint8, low=0, high=255)
    scales = 2.0 ** whole(columns, blocks, 1, low=-3, high=-1)
    if zeros:
        scales = np.concatenate([scales, whole(columns, blocks, 1, seed=1) / 2], 2)
    return PackedMatMul(bits, block), quantized, scales.astype(dtype)


def linear(*sizes):
    op, quantized, scales = weights(*sizes)
    return lambda x: op.of(x, ops.constant(quantized), ops.constant(scales))


def test_the_reference_reads_the_low_bits_first():
    quantized, scales = np.array([[0x98, 0x0F, 0x88, 0x88]], np.uint8), np.array([[[2, 0.5]]], np.float32)
    assert PackedMatMul(4, 8).reference(np.eye(4), quantized, scales).ravel().tolist() == [-1, 1, 13, -17]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("profile", "rows", "size_k", "columns"), [("native", 1, 1200, 70), ("minimal", 3, 68, 5), ("wide", 1, 1200, 70)]
)
def test_few_rows(device, form, profile, rows, size_k, columns):
    engine, matmul, x = make_engine(device, profile), linear(size_k, columns, *form), whole(rows, size_k)
    assert shaders(plan_of(matmul, x, target=engine.target)) == ["gemv"]
    check(engine, matmul, x)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("form", [form for form in FORMATS if form[2]])
def test_zero_points_keep_an_infinity_in_one_row(device, form, gated):
    op, quantized, scales = weights(128, 22, *form)
    matmul = PrologueMatMul(op, None, scaled=gated, dtype=FLOAT32)

    def multiplied(*operands):
        return apply(matmul, [*operands, ops.constant(quantized), ops.constant(scales)], FLOAT32, (1, 22))

    x = whole(1, 128)
    x[0, 77] = np.inf
    (result,) = check(make_engine(device), multiplied, x, *[whole(1, 1, 128, low=-2, high=-1)] * gated)
    assert np.isinf(result).sum() > 11


@pytest.mark.parametrize("rows", [1, 20])
def test_float16_precision_keeps_the_small_scales_of_8_bits(device, rows):
    op, quantized, scales = weights(64, 8, 8)
    small = ops.constant(quantized), ops.constant(scales * np.float32(1.3e-6))
    check(make_engine(device, half=True), lambda x: op.of(x, *small), whole(rows, 64) * 64, tolerance=5e-3)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16])
def test_many_rows(device, form, dtype):
    for size_k, columns in [(21, 5), (200, 70)]:
        check(make_engine(device), linear(size_k, columns, *form), whole(2, 19, size_k, dtype=dtype))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16])
@pytest.mark.parametrize("form", FORMATS)
def test_the_tiles_of_a_gpu(device, dtype, form):
    if device.traits.software and form not in (FORMATS[1], FORMATS[3]):
        pytest.skip("a software driver takes seconds to compile each")
    traits, matmul, x = device.traits, linear(520, 136, *form), whole(70, 520, dtype=dtype)
    problem = plan_of(matmul, x, target=Target(traits)).launches[0].cost.choice.problem
    candidates = [
        option for option in tiling.options(problem, traits) if not traits.software or option.m * option.n <= 1024
    ]
    for option in {
        (option.coopmat_regs and option.m, option.splits > 1): option for option in reversed(candidates)
    }.values():
        check(make_engine(device, tuned=always(option)), matmul, x)


@pytest.mark.parametrize("rows", [1, 20])
def test_quantized_values_and_scales_may_be_unaligned_inputs(device, rows):
    op, quantized, scales = weights(96, 9, zeros=True)

    def shifted(x, quantized, scales):
        return op.of(x, ops.slice_axis(quantized, 1, 1, None), ops.slice_axis(scales, 2, 1, None))

    padded = np.pad(quantized, [(0, 0), (1, 0)]), np.pad(scales, [(0, 0), (0, 0), (1, 0)])
    check(make_engine(device), shifted, whole(rows, 96), *padded)


def test_one_plan_serves_any_rows(either_precision):
    op, quantized, scales = weights(64, 16)
    constants = ops.constant(quantized), ops.constant(np.ones_like(scales))
    assert_symbolic(either_precision, lambda x: op.of(x, *constants), lambda n: [whole(n, 64)])


@pytest.mark.parametrize(("rows", "size_k", "columns"), [(20, 64, 200), (1, 9000, 3)])
def test_operands_past_a_binding(device, rows, size_k, columns):
    engine, matmul, x = make_engine(device, max_binding_bytes=4096), linear(size_k, columns), whole(rows, size_k)
    assert_within_limits(plan_of(matmul, x, target=engine.target), engine.target.traits)
    check(engine, matmul, x)


def constants_of(plan):
    return {(digest(storage.constant), storage.nbytes) for storage in constant_storages(plan)}


def test_any_rows_read_the_same_packed_weights_with_no_scratch_space():
    matmul, target = linear(1024, 4096), Target(LARGE, half=True)
    one, many = (plan_of(matmul, placeholder(FLOAT32, (rows, 1024)), target=target) for rows in (1, 2048))
    assert (shaders(one), shaders(many), arena_bytes(many)) == (["gemv_coopmat"], ["matmul_coopmat_regs"], 0)
    assert constants_of(one) == constants_of(many)
    held = sum(nbytes for _, nbytes in constants_of(one))
    assert held == 1024 * 4096 * 4.5 / 8
    cost = one.launches[0].cost
    assert (cost.name, cost.nbytes) == ("matmul 1x4096x1024 4-bit", held + 4 * (1024 + 4096))
    assert cost.flops == 2 * 1024 * 4096


@pytest.mark.parametrize("rows", [1, 20])
def test_projections_of_one_format_merge(device, rows):
    matmuls = [linear(64, 32), linear(64, 8), linear(64, 16), linear(64, 24, 4, 32, True)]

    def project(x):
        return [matmul(x) + ops.constant(whole(matmul(x).shape[-1])) for matmul in matmuls]

    engine, x = make_engine(device), whole(rows, 64)
    found = [launch.cost.name for launch in plan_of(project, x, target=engine.target).launches]
    assert sorted(name for name in found if name != "map") == [f"matmul {rows}x{n}x64 4-bit" for n in (24, 56)]
    check(engine, project, x)
