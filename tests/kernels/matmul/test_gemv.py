"""The GEMV kernel, and the norms and gates that are fused into its prologue."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, normal, plan_of, whole
from tests.support.kernel_choices import LARGE, always, assert_symbolic, shaders, weights_of
from tests.support.plans import assert_no_hazards, assert_within_limits, constant_storages
from vkinfer import ops
from vkinfer.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from vkinfer.core.graph import placeholder
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul.gemv_configs import GemvConfig, GemvProblem
from vkinfer.kernels.search_space import options
from vkinfer.ops.packed import PackedMatMul

GEMV = "gemv"


def matmul_k_major(a, b):
    return ops.matmul(a, ops.move_axis(b, 0, 1))


def linear(size_k, columns, dtype=FLOAT32, seed=0):
    weights = ops.constant(whole(size_k, columns, dtype=dtype, seed=seed, low=-1, high=1))
    return lambda x: ops.matmul(x, weights)


def packed_linear(size_k, columns, dtype=FLOAT32, seed=0):
    quantized = ops.constant(whole(columns, size_k // 2, dtype=np.uint8, seed=seed, low=0, high=255))
    scales = ops.constant(whole(columns, size_k // 32, 1, dtype=dtype, low=1) / 8, dtype)
    return lambda x: PackedMatMul(4, 32).of(x, quantized, scales)


def planned(engine, function, *arrays):
    return plan_of(function, *arrays, target=engine.target)


@pytest.mark.parametrize(("dtype", "rows"), [(FLOAT32, 1), (FLOAT16, 3), (BFLOAT16, 1)])
def test_weights_in_either_layout(engine, dtype, rows):
    for size_k, columns in [(68, 12), (1064, 136)]:
        a, b = whole(rows, size_k, dtype=dtype), whole(size_k, columns, dtype=dtype, low=-1, high=1)
        for function, weights in [(ops.matmul, b), (matmul_k_major, b.T.copy())]:
            assert shaders(planned(engine, function, a, weights))[-1] == GEMV
            check(engine, function, a, weights)


@pytest.mark.parametrize("rows", [1, 3])
def test_columns_that_are_not_whole_quads(either_precision, rows):
    matmul = linear(516, 37)

    def layer(x, residual):
        return ops.relu(matmul(x) + ops.constant(whole(37))) + residual

    arrays = whole(rows, 516), whole(rows, 37)
    assert shaders(planned(either_precision, layer, *arrays)) == [GEMV]
    check(either_precision, layer, *arrays)


def test_strided_rows(device):
    matmul = linear(64, 8)
    for view in (lambda x: ops.slice_axis(x, 1, 3, 67), lambda x: ops.flip(ops.slice_axis(x, 1, 4, 68), [0])):
        check(make_engine(device), lambda x, view=view: matmul(view(x)), whole(3, 72))


@pytest.mark.parametrize(
    "config", [GemvConfig(128, 128, 8, 2, 8), GemvConfig(128, 16, 8, 3, 8), GemvConfig(128, 64, 4, 1, 4)]
)
@pytest.mark.parametrize("subgroups", [True, False])
def test_forced_configs(device, config, subgroups):
    engine = make_engine(device, tuned=always(config), **({} if subgroups else {"subgroup_size": None}))
    a, b = whole(1, 2200, dtype=FLOAT16), whole(2200, 72, dtype=FLOAT16, low=-1, high=1)
    check(engine, ops.matmul, a, b)
    check(engine, matmul_k_major, a, b.T.copy())


@pytest.mark.parametrize("traits", [LARGE, replace(LARGE, subgroup_size=64, matrix_shape=None), Traits()])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("make", [linear, packed_linear])
def test_the_autotune_candidates_fit_the_device(traits, rows, make):
    matmul, x = make(2048, 256), placeholder(FLOAT32, (rows, 2048))
    half = rows == 1
    (launch,) = plan_of(matmul, x, target=Target(traits, half)).launches
    candidates = options(launch.cost.choice.problem, traits)
    assert launch.cost.choice.option == candidates[0]
    assert len(candidates) > 2
    for option in candidates:
        plan = plan_of(matmul, x, target=Target(traits, half, tuned=always(option)))
        assert plan.launches[0].cost.choice.option == option
        assert_within_limits(plan, traits)


@pytest.mark.parametrize("traits", [LARGE, replace(LARGE, subgroup_size=128), Traits()])
def test_every_problem_has_a_config(traits):
    floats = [(bits, chunk, k_major) for bits, chunk in [(32, 4), (16, 8), (16, 4)] for k_major in (False, True)]
    quantized = [
        (bits, words * 32 // bits, True) for bits in (2, 4, 8) for words in (1, 2, 4) if words * 32 // bits >= 8
    ]
    for rows, size_k, form in itertools.product((1, 2, 4, 8), (64, 1 << 15), floats + quantized):
        assert options(GemvProblem(rows, 1, size_k, *form), traits)


def norm(x, center, affine):
    y = ops.cast(ops.normalize(x, -1, 1e-5, center=center), FLOAT32)
    if "scale" in affine:
        y = y * ops.constant(normal(x.shape[-1]))
    if "shift" in affine:
        y = y + ops.constant(normal(x.shape[-1], seed=1))
    return ops.cast(y, x.dtype)


@pytest.mark.parametrize(
    ("center", "affine", "rows"),
    [(True, "scale shift", 1), (True, "shift", 5), (False, "scale", 1), (False, "", 2)],
)
@pytest.mark.parametrize("make", [linear, packed_linear])
def test_a_norm_is_fused_into_the_matmul_after_it(engine, center, affine, rows, make):
    matmul, x = make(352, 24), normal(rows, 1, 352) * np.arange(1, rows + 1, dtype=np.float32)[:, None, None] + 30

    def layer(x):
        return matmul(norm(x, center, affine))

    too_few_bindings = make is packed_linear and affine and engine.target.traits.max_storage_buffers == 4
    assert shaders(planned(engine, layer, x)) == ["rows"] * bool(too_few_bindings) + [GEMV]
    check(engine, layer, x, tolerance=1e-4)


def test_a_cast_that_rounds_stays_between_a_norm_and_its_matmul(device):
    def layer(x):
        return linear(64, 24)(ops.cast(ops.cast(norm(x, True, "") * ops.full([64], 1e5, FLOAT32), FLOAT16), FLOAT32))

    (result,) = check(make_engine(device), layer, normal(1, 64))
    assert not np.isfinite(result).any()


def test_a_norm_is_not_fused_if_the_weights_need_the_tiled_kernel(device):
    def layer(x, weights):
        return ops.matmul(norm(x, True, "scale shift"), weights)

    engine, arrays = make_engine(device), [normal(2, 64), normal(64, 7)]
    assert shaders(planned(engine, layer, *arrays)) == ["rows", "matmul_fma"]
    check(engine, layer, *arrays, tolerance=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 1e-4), (FLOAT16, 1e-2)])
@pytest.mark.parametrize("make", [linear, packed_linear])
def test_a_gated_layer_takes_two_barrier_groups(device, dtype, tolerance, make):
    gate, up, down = make(64, 160, dtype), make(64, 160, dtype, seed=1), make(160, 64, dtype)

    def layer(x):
        normal = norm(x, False, "scale")
        opening = gate(normal)
        return x + down(opening * ops.sigmoid(opening) * up(normal))

    engine, x = make_engine(device), normal(2, 1, 64, dtype=dtype)
    plan = planned(engine, layer, x)
    assert ([len(barrier_group) for barrier_group in plan.barrier_groups], set(shaders(plan))) == ([2, 1], {GEMV})
    assert_no_hazards(plan)
    check(engine, layer, x, tolerance=tolerance)


def test_an_activation_stays_with_the_matmul_before_it():
    first, second = linear(64, 64), linear(64, 64, seed=1)

    def layer(x):
        hidden = first(x)
        return second(hidden * ops.sigmoid(hidden))

    assert shaders(plan_of(layer, placeholder(FLOAT32, (1, 64)))) == [GEMV, GEMV]


@pytest.mark.parametrize("half", [False, True])
def test_one_row_and_many_share_their_weights(half):
    matmul = linear(256, 250)
    one, many = (plan_of(matmul, placeholder(FLOAT32, (rows, 256)), target=Target(LARGE, half)) for rows in (1, 99))
    assert shaders(one) == [GEMV]
    assert weights_of(one) == weights_of(many)


def test_coopmat_kernels_take_over_at_fewer_rows():
    def kernel(rows, half):
        return shaders(plan_of(linear(256, 256), placeholder(FLOAT32, (rows, 256)), target=Target(LARGE, half)))[0]

    assert [kernel(rows, half=True) == GEMV for rows in (4, 5)] == [True, False]
    assert [kernel(rows, half=False) == GEMV for rows in (8, 9)] == [True, False]


def test_one_plan_serves_a_row_beside_a_length_that_is_symbolic(device):
    matmul = linear(64, 16)

    def layer(x):
        return matmul(norm(ops.slice_axis(x, 0, -1, None), True, "scale"))

    assert_symbolic(make_engine(device), layer, lambda n: [normal(n, 64)], 1e-4, lengths=(9, 10, 11, 12, 13, 2, 40))


@pytest.mark.parametrize("make", [linear, packed_linear])
def test_weights_past_a_binding(device, make):
    engine, matmul, x = make_engine(device, max_binding_bytes=4096), make(128, 100), normal(1, 128)

    def layer(x):
        return matmul(norm(x, False, "scale"))

    plan = planned(engine, layer, x)
    assert shaders(plan).count(GEMV) > 1
    assert_within_limits(plan, engine.target.traits)
    check(engine, layer, x, tolerance=1e-4)


@pytest.mark.parametrize("limit", [1 << 27, 1 << 14])
@pytest.mark.parametrize(("size_k", "half"), [(64, False), (64, True), (512, True)])
def test_a_tied_table_is_on_the_device_once(device, size_k, half, limit):
    contents = whole(101, size_k, low=-1, high=1)
    table, engine = ops.constant(contents), make_engine(device, half=half, max_binding_bytes=limit)

    def model(tokens):
        return ops.matmul(ops.relu(ops.take(table, tokens)), ops.move_axis(table, 0, 1))

    for tokens in ([[100]], [[0, -1, 5, 99, -101, 64], [7, 7, 50, 31, 32, 33]]):
        plan = planned(engine, model, np.array(tokens))
        elements = sum(storage.size for storage in constant_storages(plan))
        assert contents.size <= elements < 1.5 * contents.size  # Each part may be padded to whole loads.
        check(engine, model, np.array(tokens))
