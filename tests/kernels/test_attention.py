"""The fused attention kernels against the formula."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, normal, plan_of, reference, traced
from tests.support.plans import names
from vkinfer import ops
from vkinfer.kernels import attention

TOLERANCES = {False: 2e-5, True: 1e-2}
BLOCKINGS = attention.UNIT_BLOCKINGS + attention.REGISTER_BLOCKINGS


def attend(q, k, v, *masks):
    scores = ops.matmul(q, ops.move_axis(k, -1, -2)) * q.shape[-1] ** -0.5
    return ops.matmul(ops.softmax(sum(masks, scores)), v)


def operands(queries, keys, head=32, values=32, dtype=np.float32):
    shapes = [(queries, head), (keys, head), (keys, values)]
    return [normal(2, 3, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def hiding(hidden):
    return np.where(hidden, -np.inf, 0).astype(np.float32)


def check_fused(engine, *arrays, tolerance=None):
    assert names(plan_of(attend, *arrays, target=engine.target)) == ["attention"]
    check(engine, attend, *arrays, tolerance=tolerance or TOLERANCES[engine.target.half])


def test_ragged_lengths(either_precision):
    for queries, keys in [(1, 2), (1, 70), (7, 5), (16, 16), (33, 129), (130, 67)]:
        check_fused(either_precision, *operands(queries, keys))


@pytest.mark.parametrize(("head", "values"), [(8, 8), (40, 24), (16, 64)])
def test_head_widths(either_precision, head, values):
    check_fused(either_precision, *operands(19, 37, head, values))


def test_every_profile_of_traits(engine):
    check(engine, attend, *operands(35, 45, 16, 16), normal(2, 1, 1, 45), tolerance=TOLERANCES[False])


@pytest.mark.parametrize("shape", [(2, 1, 1, 45), (21, 45), (2, 3, 21, 45), (3, 21, 1), (2, 1, 21, 48)])
def test_masks_broadcast(either_precision, shape):
    check_fused(either_precision, *operands(21, max(shape[-1], 45)), normal(*shape))


def test_whole_blocks_of_hidden_keys(either_precision):
    hidden = np.stack([np.arange(300) < 270, np.arange(300) > 2]).reshape(2, 1, 1, 300)
    check_fused(either_precision, *operands(9, 300), hiding(hidden))


def test_a_row_with_every_key_hidden_is_nan_and_spoils_no_other(either_precision):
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


def test_float16_operands(device):
    check_fused(make_engine(device), *operands(21, 45, dtype=np.float16), tolerance=TOLERANCES[True])


@pytest.mark.parametrize("head", [32, 64])
@pytest.mark.parametrize("blocking", BLOCKINGS, ids=lambda b: f"{b.units}-{b.queries}-{b.keys}-{b.teams}")
def test_every_blocking_that_fits(device, blocking, head):
    if device.traits.software:
        pytest.skip("a software driver takes minutes to compile large tiles")
    if blocking.units and device.traits.matrix_shape is None:
        pytest.skip("the device has no matrix units")
    if not blocking.fits(head, head, device.traits):
        pytest.skip("the blocking does not fit the device")
    engine = make_engine(device, half=blocking.units, tuned=SimpleNamespace(get=lambda problem: blocking))
    arrays = [*operands(77, 150, head, head), hiding(np.arange(150) < np.arange(77)[:, None] * 1.8)]
    (launch,) = plan_of(attend, *arrays, target=engine.target).launches
    assert (launch.constants["TILE_Q"], launch.constants["TILE_K"]) == (blocking.queries, blocking.keys)
    check_fused(engine, *arrays)
