"""The layout of PyTorch's multi-head attention, whose sequence comes before its batch."""

import pytest

from tests.support.graphs import check, make_engine, plan_of, whole
from tests.support.plans import names
from vkinfer import ops


def heads_of(packed):
    """Take the queries from [tokens, batch, 3 * width], as [batch, heads, tokens, 8]."""
    merged = ops.reshape(ops.slice_axis(packed, 2, 0, 16), (5, 3 * 2, 8))
    return ops.reshape(ops.move_axis(merged, 0, 1), (3, 2, 5, 8)) * 2


def test_heads_that_are_merged_with_the_batch_and_split_again_are_not_copied(device):
    plan = plan_of(heads_of, whole(5, 3, 48))
    assert (names(plan), plan.lifetimes) == (["map"], {})
    check(make_engine(device), heads_of, whole(5, 3, 48))


@pytest.mark.parametrize("shape", [(3, 2, 4, 1, 5), (1, 6, 2, 2, 5), (2, 12, 5, 1), (6, 4, 5, 1), (3, 2, 2, 10)])
def test_any_reshape_of_a_transpose_keeps_its_meaning(device, shape):
    check(
        make_engine(device),
        lambda x: ops.reshape(ops.transpose(ops.reshape(x, (4, 5, 6)), (2, 0, 1)), shape),
        whole(120),
    )


def test_short_batches_that_share_their_weights_become_rows(device):
    weights = ops.constant(whole(16, 128))

    def project(x):
        return ops.matmul(ops.move_axis(ops.relu(x), 0, 1), weights)

    assert names(plan_of(project, whole(3, 20, 16))) == ["map", "matmul"]
    assert plan_of(project, whole(3, 20, 16)).launches[1].cost.choice.problem.rows == 60
    check(make_engine(device), project, whole(3, 20, 16))
