"""Wide heads, as in an image decoder's attention. If they fit no tile, they run as matmuls on parts of the queries."""

import numpy as np
import pytest

from benchmarks import counts
from tests.support.attention import TOLERANCES, attend, operands, option_cases
from tests.support.graphs import Counted, assert_close, check, make_engine, normal, plan_of, traced
from tests.support.plans import arena_bytes, assert_no_hazards, constant_storages, names
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import elementwise, placeholder
from vkinfer.core.traits import Traits
from vkinfer.kernels.attention import selection
from vkinfer.kernels.base.task import Target

WIDTH = 24


@pytest.fixture
def _small_parts(monkeypatch):
    """Let a narrow head stand for a wide one, so that few queries make several parts."""
    monkeypatch.setattr(selection, "fitting_tilings", lambda *_: [])
    monkeypatch.setattr(selection, "MAX_STORED_SCORES", 4096)
    monkeypatch.setattr(selection, "MAX_PART_SCORES", 4096)


def tokens(count, width=WIDTH):
    return [normal(1, count, width, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("shape", [(1, 4096, 512), (4, 16384, 384)])
def test_no_scores_are_stored_where_subgroups_can_divide_the_head(shape, half):
    plan = plan_of(attend, *(placeholder(FLOAT32, shape) for _ in range(3)), target=Target(counts.HOPPER, half=half))
    assert names(plan) == ["attention"]


@pytest.mark.parametrize(
    ("traits", "shape"),
    [
        *((Traits(), shape) for shape in [(1, 16384, 512), (4, 16384, 512), (1, 65536, 512), (1, 16384, 1024)]),
        (counts.HOPPER, (1, 16384, 1024)),
    ],
)
def test_memory_grows_with_the_operands_and_not_with_the_scores(shape, traits):
    inputs = [placeholder(FLOAT32, shape) for _ in range(3)]
    plan = plan_of(attend, *inputs, target=Target(traits))
    assert "attention" not in names(plan)  # The decode kernel would read all the keys again for each query.
    copies = 3 + ("split_b" in names(plan))  # The float16 pieces of K or V are as large as the operand.
    assert arena_bytes(plan) <= (2 * selection.MAX_PART_SCORES + copies * inputs[0].size) * FLOAT32.itemsize
    assert_no_hazards(plan)


def test_a_causal_mask_is_not_kept_as_a_constant():
    inputs = [placeholder(FLOAT32, (1, 1, 16384, 576)) for _ in range(3)]
    plan = plan_of(lambda *x: ops.attend(*x, causal=True), *inputs, target=Target(counts.HOPPER))
    assert sum(storage.nbytes for storage in constant_storages(plan)) < 1 << 20


def test_a_real_wide_head(either_precision, monkeypatch):
    monkeypatch.setattr(selection, "MAX_STORED_SCORES", 0)
    monkeypatch.setattr(selection, "MAX_PART_SCORES", 0)
    arrays = [normal(1, count, 520, seed=seed) for seed, count in enumerate((1043, 40, 40))]
    assert names(plan_of(attend, *arrays, target=either_precision.target)).count("softmax") == 2
    check(either_precision, attend, *arrays, tolerance=TOLERANCES[either_precision.target.half])


def test_a_real_wide_head_that_is_causal_and_masked(either_precision):
    def causal(q, k, v, mask):
        return ops.attend(q, k, v, mask, causal=True, offset=16)

    arrays = [*operands(19, 35, 512, 512), normal(2, 1, 1, 35)]
    check(either_precision, causal, *arrays, tolerance=TOLERANCES[either_precision.target.half])


@pytest.mark.usefixtures("_small_parts")
@pytest.mark.parametrize("case", option_cases(1, 2))
def test_each_option(device, case):
    engine, (function, arrays) = make_engine(device), option_cases(99, 150, WIDTH)[case]
    assert names(plan_of(function, *arrays, target=engine.target)).count("softmax") == 4
    assert np.isfinite(check(engine, function, *arrays, tolerance=TOLERANCES[False])[0]).all()


@pytest.mark.usefixtures("_small_parts")
def test_guarded_rows_become_zero_with_one_softmax_for_each_part(device):
    def guarded(q, k, v, mask):
        weights = ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2)) + mask)
        return ops.matmul(ops.where(elementwise("isnan", weights), 0, weights), v)

    engine, mask = make_engine(device), normal(80, 80)
    mask[[3, 70]] = -np.inf
    assert names(plan_of(guarded, *tokens(80), mask, target=engine.target)).count("softmax") == 2
    assert not check(engine, guarded, *tokens(80), mask, tolerance=1e-4)[0][0, [3, 70]].any()


@pytest.mark.usefixtures("_small_parts")
def test_one_plan_serves_the_lengths_that_have_as_many_parts(device):
    run = Counted(make_engine(device), attend)
    for count in (100, 101, 103, 128, 97, 114):
        run.check(*tokens(count), tolerance=TOLERANCES[False])
    assert run.traces == 2
    for count in (30, 70, 200, 99):
        run.check(*tokens(count), tolerance=TOLERANCES[False])


@pytest.mark.usefixtures("_small_parts")
@pytest.mark.parametrize("limits", [{}, {"max_binding_bytes": 4096}], ids=["whole", "in several bindings"])
def test_float16_products_that_fit_only_once_they_are_scaled(device, limits):
    def scaled_first(q, k, v):
        return ops.matmul(ops.softmax(ops.matmul(q * 2**-7, ops.move_axis(k * 2**-7, -1, -2))), v)

    q, k, v = ((x * 2 + centre).astype(np.float16) for x, centre in zip(tokens(80), (64, 64, 0), strict=True))
    assert (q[0].astype(np.float32) @ k[0].T.astype(np.float32)).min() > np.finfo(np.float16).max
    (expected,) = traced(make_engine(device), scaled_first)(*(x.astype(np.float32) for x in (q, k, v)))
    (actual,) = traced(make_engine(device, **limits), scaled_first)(q, k, v)
    assert_close(actual.astype(np.float32), expected, TOLERANCES[True])
