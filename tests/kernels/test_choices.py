"""Which kernels matmuls and attentions choose, and that one symbolic plan serves other sizes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.attention import attend, one_of_each_shader
from tests.support.graphs import SOFTWARE, make_engine, normal, plan_of, whole
from tests.support.kernel_choices import LARGE, always, assert_symbolic, shaders, weights_of
from tests.support.plans import arena_bytes
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.core.graph import placeholder
from vkinfer.gpu.discovery.fragments import fragment_layout
from vkinfer.kernels.attention.flash_tiling import AttentionProblem, AttentionTiling
from vkinfer.kernels.base.costs import estimate
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul import tiling, winograd

SAME = ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))


def linear(rows, size_k, columns, traits=LARGE, half=False):
    weights = ops.constant(np.zeros((size_k, columns), np.float32))
    return plan_of(lambda x: ops.matmul(x, weights), placeholder(FLOAT32, (rows, size_k)), target=Target(traits, half))


def convolution(side, channels, window=SAME):
    weights = ops.constant(np.zeros((channels, channels, 3, 3), np.float32))
    x = placeholder(FLOAT32, (1, side, side, channels))
    target = Target(replace(LARGE, bfloat16_matrices=False))
    return plan_of(lambda x: ops.move_axis(ops.conv(ops.move_axis(x, -1, 1), weights, window), 1, -1), x, target=target)


@pytest.mark.parametrize(("rows", "size_k", "columns"), [(128, 3072, 768), (128, 768, 2304), (197, 3072, 768)])
def test_partial_sums_stay_in_proportion_to_the_activations(rows, size_k, columns):
    assert arena_bytes(linear(rows, size_k, columns)) <= 2 * 4 * rows * (size_k + columns)


@pytest.mark.parametrize(("batches", "cheaper"), [(1, False), (1000, True)])
def test_a_short_last_split_saves_time_only_where_workgroups_queue(batches, cheaper):
    split = AttentionTiling(False, 64, 48, 16, splits=3)
    short, full = (split.workload(AttentionProblem(batches, 64, n * 48, 64, 64, False, False), LARGE) for n in (7, 9))
    assert (short.iterations, short.mean_iteration_share) == (3, 7 / 9)
    assert (full.iterations, full.mean_iteration_share) == (3, 1)
    assert (estimate(short, LARGE) < estimate(full, LARGE)) == cheaper


def test_winograd_needs_no_scratch_space_and_no_larger_weights():
    fast, strided = convolution(128, 128), convolution(128, 128, replace(SAME, strides=(2, 2)))
    assert (shaders(fast), arena_bytes(fast)) == (["winograd"], 0)
    assert "winograd" not in shaders(strided)
    assert weights_of(fast) == weights_of(strided)


def test_coopmat_regs_needs_a_known_fragment_layout_and_its_weights_suit_any_rows():
    many, one = linear(4096, 1024, 4096, half=True), linear(1, 1024, 4096, half=True)
    assert shaders(many) == ["matmul_coopmat_regs"]
    assert weights_of(many) == weights_of(one)
    assert shaders(linear(4096, 1024, 4096, replace(LARGE, known_fragments=False), half=True)) == ["matmul_coopmat"]


@pytest.mark.parametrize(
    ("before", "columns", "after", "chunks"),
    [(8, 1024, 8, True), (4, 1024, 4, False), (8, 1024, 4, False), (8, 1028, 4, False)],
)
def test_results_are_stored_in_chunks_only_where_every_row_is_aligned(before, columns, after, chunks):
    def joined(left, x, right):
        return ops.concat([left, ops.matmul(x, ops.constant(np.ones((1024, columns), FLOAT16))), right], 1)

    plan = plan_of(joined, *(placeholder(FLOAT16, (4096, n)) for n in (before, 1024, after)), target=Target(LARGE))
    (launch,) = (each for each in plan.launches if each.shader.startswith("matmul_coopmat_regs"))
    assert launch.constants["OUTPUT_CHUNKS"] == chunks


def test_keys_are_split_only_where_the_queries_leave_the_device_idle():
    def plan(batches, queries):
        operands = (placeholder(FLOAT32, (batches, length, 64)) for length in (queries, 2048, 2048))
        return shaders(plan_of(attend, *operands, target=Target(LARGE)))

    assert plan(8, 1) == ["attention_decode", "attention_combine_splits"]
    assert plan(8, 8) in ([flash, "attention_combine_splits"] for flash in ("attention_fma", "attention_bf16x6"))
    assert plan(64, 2048) == ["attention_bf16x6"]


def test_the_probe_finds_each_element_of_a_fragment_in_some_lane(device):
    if device.traits.matrix_shape is None:
        pytest.skip("the device has no matrix coopmat")
    m, n, k = device.traits.matrix_shape
    for held, size in zip(fragment_layout(device), (m * k, k * n, m * n), strict=True):
        assert set(held.ravel()) - {-1} == set(range(size))


def test_one_plan_serves_matmuls_of_any_m_n_and_k(either_precision):
    weights = ops.constant(whole(128, 128, low=-1, high=1))
    assert_symbolic(either_precision, lambda x: ops.matmul(x, weights), lambda n: [whole(n, 128)])
    assert_symbolic(either_precision, ops.matmul, lambda n: [whole(5, n), whole(n, n)])


def test_splits_of_a_symbolic_k_may_be_empty(device):
    engine = make_engine(device, tuned=always(replace(tiling.fixed_tiling(False, SOFTWARE), splits=4)))
    assert_symbolic(engine, ops.matmul, lambda n: [whole(5, 8 * n), whole(8 * n, 8)])


def test_one_plan_serves_attentions_of_any_length(device):
    for tiles in one_of_each_shader(device.traits):
        for splits in (1, 3):
            engine = make_engine(device, half=tiles.coopmat, tuned=always(replace(tiles, splits=splits)))
            assert_symbolic(engine, attend, lambda n: [normal(2, n, 32, seed=seed) for seed in range(3)], 1e-2)


def test_one_plan_serves_winograd_on_any_image(device):
    weights = ops.constant(whole(8, 8, 3, 3))
    engine = make_engine(device, tuned=always(winograd.WinogradTiling(8, 8, 8, 2, 4)))
    assert_symbolic(engine, lambda x: ops.conv(x, weights, SAME), lambda n: [whole(1, 8, 5, n)])
