"""Matmuls and convolutions of symbolic size choose their hints' kernels, and one plan serves all ordinary sizes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.graphs import SOFTWARE, assert_close, plan_of, reference, trace, whole
from tests.support.kernel_choices import LARGE, always, shaders
from tests.support.plans import assert_no_hazards
from tests.support.symbolic import SymbolicPlan
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32, INT8, INT32
from vkinfer.core.graph import placeholder
from vkinfer.core.symbolic import ShapeEnv, hint
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul import tiling
from vkinfer.kernels.matmul.problem import MatMulProblem
from vkinfer.kernels.search_space import options
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.quantized import integer_conv, integer_matmul, quantize_dynamically
from vkinfer.runtime.plans.tuning_cache import TuningCache

GPU = replace(LARGE, integer_dot=True, integer_matrix_shape=(16, 16, 32))
ZERO = ops.constant(np.int8(1))


def weights(*shape, dtype=np.float32):
    return ops.constant(whole(*shape, dtype=dtype, seed=1))


def window(size, stride=1, rank=2):
    return ops.Window((size,) * rank, (stride,) * rank, (1,) * rank, (size // 2,) * rank, (size // 2,) * rank)


def conv(filters, size, stride=1, groups=1):
    def convolve(x):
        rank = x.rank - 2
        kernel = weights(filters, x.shape[1] // groups, *[size] * rank, dtype=x.dtype)
        return ops.conv(x, kernel, window(size, stride, rank), groups)

    return convolve


def linear(columns):
    return lambda x: ops.matmul(x, weights(x.shape[-1], columns))


def packed(x):
    quantized = whole(64, x.shape[-1] // 2, dtype=np.uint8, low=0, high=255)
    return PackedMatMul(4, 32).of(x, ops.constant(quantized), weights(64, x.shape[-1] // 32, 2))


def normalized_linear(x):
    return linear(12)(ops.normalize(x, 1, 1e-5) * weights(x.shape[1]))


def gated_linear(x):
    return linear(12)(linear(64)(x) * ops.matmul(x, weights(x.shape[-1], 64) + 1))


def dynamic_int8(x):
    quantized, _, zero = quantize_dynamically(ops.relu(linear(64)(x)))
    return integer_matmul(quantized, zero, weights(64, 32, dtype=np.int8), ZERO)


def int8_conv(filters, size, stride=1, groups=1):
    def convolve(x):
        kernel = weights(filters, x.shape[1] // groups, size, size, dtype=np.int8)
        return integer_conv(ops.cast(x, INT8), ZERO, kernel, ZERO, window(size, stride), groups)

    return convolve


def gram(x):
    """Its K is the length of the last axis but one."""
    return ops.matmul(ops.move_axis(x, -1, -2), x)


def scores(x):
    """Its rows and its columns are the length of the last axis but one."""
    return ops.matmul(x, ops.move_axis(x, -1, -2))


# A function, the shape of its operand for a size, and a typical size.
CASES = {
    "gemv": (linear(256), lambda n: (n, 512), 3),
    "gemv with a norm": (normalized_linear, lambda n: (n, 512), 2),
    "gemv with a gate": (gated_linear, lambda n: (n, 1, 512), 1),
    "gemv of packed weights": (packed, lambda n: (n, 512), 1),
    "split-K": (linear(256), lambda n: (2, n, 4096), 20),
    "many rows": (linear(1024), lambda n: (n, 512), 3000),
    "packed weights": (packed, lambda n: (n, 512), 100),
    "transposed rows": (lambda x: linear(64)(ops.move_axis(x, 0, 1)), lambda n: (64, n), 99),
    "columns": (scores, lambda n: (4, n, 64), 99),
    "K": (gram, lambda n: (4, n, 64), 99),
    "batches": (gram, lambda n: (n, 32, 64), 6),
    "stem": (conv(32, 7, 2), lambda n: (1, 3, n, n + 3), 224),
    "3 x 3": (conv(64, 3), lambda n: (1, 64, n, n), 112),
    "3 x 3 of a batch": (conv(64, 3), lambda n: (n, 64, 7, 7), 100),
    "pointwise": (conv(64, 1), lambda n: (1, 32, 5, n), 200),
    "strided pointwise": (conv(64, 1, 2), lambda n: (1, 32, n, n), 56),
    "grouped": (conv(64, 3, 2, 8), lambda n: (2, 64, n, 9), 56),
    "depthwise": (conv(64, 3, 1, 64), lambda n: (1, 64, n, n), 112),
    "1-D": (conv(192, 5), lambda n: (1, 192, n), 100),
    "pool": (lambda x: ops.pool("maximum", x, window(3, 2)), lambda n: (1, 64, n, n), 112),
    "int8": (dynamic_int8, lambda n: (n, 64), 500),
    "int8 conv": (int8_conv(32, 3, 2), lambda n: (n, 16, 9, 9), 50),
    "int8 depthwise": (int8_conv(64, 3, 1, 64), lambda n: (1, 64, n, n), 112),
}
CHOSEN = ("THREADS", "TILE_M", "TILE_N", "TILE_K", "ROWS", "COLUMNS", "STRIP", "PIXELS", "PIECE", "NORM", "FACTORS")


def compiled(function, shape_of, target, typical, traced, *, from_data=True, high=4000):
    shape_env = ShapeEnv()
    size = shape_env.variable(traced, 0 if from_data else 2, high, typical=typical, from_data=from_data)
    return shape_env, SymbolicPlan(shape_env, *trace(function, placeholder(FLOAT32, shape_of(size))), target)


def kernels(plan):
    """The shader, the tiles and the number of workgroups at the hints, of each launch that multiplies or slides."""
    return [
        (launch.shader, [launch.constants.get(name) for name in CHOSEN], hint(launch.grid[0] * launch.grid[1]))
        for launch in plan.launches
        if launch.shader.startswith(("matmul", "gemv", "win", "int8", "pack", "reduce"))
    ]


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_one_plan_has_the_kernels_of_its_hint_and_serves_other_sizes(name, half):
    (function, shape_of, typical), target = CASES[name], Target(GPU, half)
    exact = plan_of(function, placeholder(FLOAT32, shape_of(typical)), target=target)
    for from_data, traced in [(False, 8), (True, 0), (True, 1)]:
        _, symbolic = compiled(function, shape_of, target, typical, traced, from_data=from_data, high=typical + 300)
        assert kernels(symbolic.plan) == kernels(exact)
        assert_no_hazards(symbolic.plan)
        assert [n for n in range(0 if from_data else 2, 300) if not symbolic.accepts(n)] == []


def run_at_sizes(device, function, shape_of, target, typical, sizes, tolerance=0):
    _, plan = compiled(function, shape_of, target, typical, sizes[0], high=max(sizes))
    for size in sizes:
        x = whole(*shape_of(size))
        assert_close(plan.run(device, [size], [x])[0], reference(function, x)[0], tolerance)
    return plan.plan


@pytest.mark.parametrize(("function", "typical"), [(packed, 1), (normalized_linear, 2), (gated_linear, 4)])
def test_gemv_takes_more_rows_than_its_hint_in_blocks(device, function, typical):
    plan = run_at_sizes(device, function, lambda n: (n, 64), Target(device.traits), typical, [3, 0, 1, 2, 4, 19], 1e-5)
    assert set(shaders(plan)) == {"gemv"}


def test_calls_with_more_rows_run_fewer_splits(device):
    target = Target(device.traits, tuned=always(replace(tiling.fixed_tiling(False, SOFTWARE), splits=5)))
    plan = run_at_sizes(device, linear(8), lambda n: (n, 36), target, 10, [0, 1, 10, 13, 17, 26, 50, 200])
    (partials,) = plan.lifetimes
    assert partials.nbytes == 4 * 8 * (5 * 10 + 200)


@pytest.mark.parametrize("function", [gram, lambda x: gram(ops.cast(x, INT32))], ids=["float", "integer"])
def test_a_k_from_data_may_be_empty_or_longer_than_one_split(device, function):
    run_at_sizes(device, function, lambda n: (n, 3), Target(device.traits), 5, [9000, 0, 1, 7, 4097])


@pytest.mark.parametrize(
    "function",
    [lambda x: conv(8, 3, 2)(ops.cast(x, FLOAT16)), int8_conv(4, 3), conv(3, 3, 1, 3)],
    ids=["float", "int8", "depth"],
)
def test_a_batch_or_a_width_from_data_may_be_zero(device, function):
    run_at_sizes(device, function, lambda n: (n, 3, 5, 6), Target(device.traits), 4, [0, 1, 5])
    run_at_sizes(device, function, lambda n: (2, 3, 5, n), Target(device.traits), 4, [0, 1, 2, 5])


def test_a_range_that_its_producer_records_follows_the_rows_of_each_call(device):
    plan = run_at_sizes(device, dynamic_int8, lambda n: (n, 8), Target(device.traits), 20, [9, 0, 1, 300])
    assert "min_max" not in shaders(plan)
    assert max(hint(storage.size) for storage in plan.lifetimes) < 2 * 20 * 64


@pytest.mark.parametrize("typical", [2, 20])
def test_a_call_far_too_large_for_a_kernel_for_few_rows_gets_a_plan_that_serves_all(typical):
    function, target = linear(2048), Target(GPU, half=True)
    _, small = compiled(function, lambda n: (n, 4096), target, typical, typical, high=50_000)
    _, large = compiled(function, lambda n: (n, 4096), target, 4097, 4097, high=50_000)
    assert (small.accepts(4096), small.accepts(4097)) == (True, False)
    assert (shaders(large.plan), large.accepts(1), large.accepts(50_000)) == (["matmul_coopmat_regs"], True, True)


def test_a_symbolic_plan_uses_the_tuned_tiling_of_a_nearby_size(tmp_path, monkeypatch):
    monkeypatch.setenv("VKINFER_CACHE_DIR", str(tmp_path))
    problem, cache = MatMulProblem(1, 128, 256, 512, coopmat=False, allows_bf16x6=True), TuningCache(b"card", GPU)
    tuned = options(problem, GPU)[-1]
    cache.remember({problem: tuned})

    def chosen(typical):
        _, symbolic = compiled(linear(256), lambda n: (n, 512), Target(GPU, tuned=cache), typical, 5)
        return symbolic.plan.launches[0].cost.choice.option

    assert [chosen(typical) == tuned for typical in (40, 100, 128, 250, 300)] == [False, True, True, True, False]
