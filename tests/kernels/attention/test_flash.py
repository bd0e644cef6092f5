"""The flash attention kernels against the formula."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.attention import TOLERANCES, attend, hiding, one_of_each_shader, operands
from tests.support.graphs import HOPPER, check, make_engine, normal, plan_of, reference, traced
from tests.support.kernel_choices import engine_for
from tests.support.plans import names
from vkinfer import ops
from vkinfer.core.graph import Value
from vkinfer.kernels.attention import flash_tiling
from vkinfer.ops.attention.primitive import Attention

TILINGS = flash_tiling.listed_tilings(True, HOPPER) + flash_tiling.listed_tilings(False, HOPPER)


def check_fused(engine, *arrays, tolerance=None):
    assert names(plan_of(attend, *arrays, target=engine.target)) in (
        ["attention"],
        ["attention", "attention_combine_splits"],
    )
    check(engine, attend, *arrays, tolerance=tolerance or TOLERANCES[engine.target.half])


def test_ragged_lengths(either_precision):
    for queries, keys in [(1, 2), (1, 70), (7, 5), (16, 16), (33, 129), (130, 67)]:
        check_fused(either_precision, *operands(queries, keys))


@pytest.mark.parametrize(("head_dim", "value_dim"), [(8, 8), (40, 24), (16, 64)])
def test_head_widths(either_precision, head_dim, value_dim):
    check_fused(either_precision, *operands(19, 37, head_dim, value_dim))


def test_every_profile_of_traits(engine):
    check(engine, attend, *operands(35, 45, 16, 16), normal(2, 1, 1, 45), tolerance=TOLERANCES[False])


@pytest.mark.parametrize("shape", [(2, 1, 1, 45), (21, 45), (2, 3, 21, 45), (3, 21, 1), (2, 1, 21, 48)])
def test_masks_broadcast(either_precision, shape):
    check_fused(either_precision, *operands(21, max(shape[-1], 45)), normal(*shape))


def test_whole_tiles_of_hidden_keys(either_precision):
    hidden = np.stack([np.arange(300) < 270, np.arange(300) > 2]).reshape(2, 1, 1, 300)
    check_fused(either_precision, *operands(9, 300), hiding(hidden))


def test_a_row_with_every_key_hidden_is_nan_and_affects_no_other(either_precision):
    hidden = np.zeros((20, 37), bool)
    hidden[[0, 17]] = True
    arrays = [*operands(20, 37), hiding(hidden)]
    assert np.isnan(reference(attend, *arrays)[0][:, :, 17]).all()
    check_fused(either_precision, *arrays)


def test_a_row_under_the_lowest_finite_mask_is_the_mean_of_the_values(either_precision):
    q, k, v = operands(5, 37)
    (result,) = traced(either_precision, attend)(q, k, v, np.full((5, 37), np.finfo(np.float32).min))
    np.testing.assert_allclose(result, np.broadcast_to(v.mean(2, keepdims=True), result.shape), atol=2e-3)


def test_scores_whose_exponentials_would_overflow(device):
    q, k, v = operands(18, 70)
    check_fused(make_engine(device), q * 60, k, v, tolerance=1e-3)


@pytest.mark.parametrize("scale", [0.17, -0.17, 0.0, 3.0])
def test_scores_near_the_most_that_float16_operands_give(device, scale):
    """One key wins each row by far more than rounding, but for a scale of zero."""
    q, k, v = operands(21, 200)
    q, k = ((x * 8192).astype(np.float16).astype(np.float32) for x in (q, k))
    for engine, queries, tolerance in each_kernel(device):
        check(engine, lambda *x: ops.attend(*x, scale=scale), q[:, :, :queries], k, v, tolerance=tolerance)


def test_float16_operands(device):
    check_fused(make_engine(device), *operands(21, 45, dtype=np.float16), tolerance=TOLERANCES[True])


def test_splits_of_the_keys_that_are_hidden_or_empty(device):
    hidden = np.stack([np.arange(150) < 140, np.arange(150) > 2, np.arange(150) >= 0])[:, None]
    for tiling in one_of_each_shader(device.traits):
        for splits in (2, 7, 24):
            engine = engine_for(device, replace(tiling, splits=splits))
            assert "attention_combine_splits" in names(plan_of(attend, *operands(21, 150), target=engine.target))
            check_fused(engine, *operands(21, 150), hiding(hidden))
        check(engine, lambda *x: attend(*x[:3]) * 2 + x[3], *operands(21, 150), normal(32), tolerance=1e-2)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_guard_gives_zeros_to_rows_whose_weights_are_nan(device, splits):
    mask = hiding(np.broadcast_to(np.arange(21)[:, None] % 7 == 0, (21, 150)))
    mask[3, 100] = np.nan

    def guarded(*values):
        return Value(values[0].dtype, values[0].shape, Attention(0.2, guarded=True), values)

    for tiling in one_of_each_shader(device.traits):
        engine = engine_for(device, replace(tiling, splits=splits))
        (result,) = check(
            engine, guarded, *operands(21, 150), mask, tolerance=TOLERANCES[tiling.coopmat or tiling.half]
        )
        assert not result[:, :, [0, 3, 7]].any()


def selecting(q, k, v, visible, *masks):
    scores = ops.where(visible, ops.matmul(q, ops.move_axis(k, -1, -2)) * 0.2, -3.0)
    return ops.matmul(ops.softmax(sum(masks, scores)), v)


def each_kernel(device, splits=1):
    """Yield an engine, a number of queries and a tolerance for each attention shader."""
    for tiling in one_of_each_shader(device.traits):
        yield engine_for(device, replace(tiling, splits=splits)), 21, TOLERANCES[tiling.coopmat or tiling.half]
    yield make_engine(device), 2, TOLERANCES[False]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("keys", [45, 72])
def test_a_selection_hides_keys_that_are_not_finite(device, keys, masked):
    for engine, queries, tolerance in each_kernel(device):
        q, k, v = operands(queries, keys)
        visible = normal(3, queries, keys) > 0
        k[:, :, 5], k[:, :, -1], visible[..., [5, -1]] = np.nan, np.inf, False
        arrays = [q, k, v, visible, *[normal(keys)] * masked]
        assert names(plan_of(selecting, *arrays, target=engine.target)) == ["attention"]
        assert np.isfinite(check(engine, selecting, *arrays, tolerance=tolerance)).all()


@pytest.mark.parametrize("splits", [1, 3])
def test_an_infinity_in_the_last_value_stays_one(device, splits):
    for engine, queries, tolerance in each_kernel(device, splits):
        q, k, v = operands(queries, 77)
        v[:, :, -1, 3] = np.inf
        assert np.isposinf(check(engine, attend, q, k, v, tolerance=tolerance)[0][..., 3]).all()


@pytest.mark.parametrize("splits", [1, 3])
def test_a_guard_does_not_hide_values_that_are_not_finite(device, splits):
    def guarded(q, k, v, mask):
        weights = ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2)) * 0.2 + mask)
        return ops.matmul(ops.where(ops.elementwise("isnan", weights), 0, weights), v)

    for engine, queries, tolerance in each_kernel(device, splits):
        (q, k, v), mask = operands(queries, 150), normal(queries, 150)
        mask[0], mask[1, 100], v[0, :, 7, 2], v[0, :, 140, 9] = -np.inf, np.nan, np.nan, np.inf
        (result,) = check(engine, guarded, q, k, v, mask, tolerance=tolerance)
        assert np.isnan(result[0, :, :2]).sum() == 3 * 2 * 2


@pytest.mark.parametrize("head_dim", [24, 64, 128, 328, 512])
@pytest.mark.parametrize("tiling", TILINGS, ids=lambda b: f"{b.shader}-{b.queries}-{b.keys}-{b.workers}")
def test_every_tiling_that_fits(device, tiling, head_dim):
    if device.traits.software:
        pytest.skip("a software driver takes minutes to compile large tiles")
    if tiling.coopmat and device.traits.matrix_shape is None:
        pytest.skip("the device has no matrix coopmat")
    if not tiling.fits(head_dim, head_dim, device.traits):
        pytest.skip("the tiling does not fit the device")
    engine = engine_for(device, tiling)
    if not flash_tiling.fitting_tilings(head_dim, head_dim, tiling.coopmat, engine.target.traits):
        pytest.skip("packed arithmetic takes only heads that also fit a float32 tile")
    arrays = [*operands(77, 150, head_dim, head_dim), hiding(np.arange(150) < np.arange(77)[:, None] * 1.8)]
    (launch,) = plan_of(attend, *arrays, target=engine.target).launches
    assert (launch.constants["TILE_Q"], launch.constants["TILE_K"]) == (tiling.queries, tiling.keys)
    check_fused(engine, *arrays)
    check_fused(engine, *operands(150, 77, head_dim, head_dim))
    check_fused(engine, *operands(9, 72, head_dim, head_dim), normal(9, 72))
    for keys in (72, 77):
        arrays = [*operands(77, keys, head_dim, head_dim), normal(77, keys) > 0, normal(keys)]
        check(engine, selecting, *arrays, tolerance=TOLERANCES[tiling.coopmat or tiling.half])


@pytest.mark.parametrize("slope", [0.0, 0.01, 0.3, -0.3])
def test_many_keys_whose_scores_rise_or_fall(device, slope):
    """The running maximum changes in every tile of keys, or in hardly any."""
    q, k, v = (x[:1, :1] for x in operands(40, 450, 24, 24))
    q[..., 0], k[..., 0] = 5, np.arange(450) * slope
    k[..., 300, :] *= 8
    for tiling in one_of_each_shader(device.traits):
        tolerance = TOLERANCES[True] if tiling.coopmat or tiling.half else 1e-4
        check(engine_for(device, tiling), attend, q, k, v, tolerance=tolerance)
