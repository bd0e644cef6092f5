"""Tensors that are stored inside the concatenation that reads them."""

import pytest

from tests.support.graphs import check, make_engine, plan_of, whole
from tests.support.plans import assert_no_hazards, names
from vkinfer import ops
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Target

SAME = ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
HALVING = ops.Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0))
ROOMY = Target(Traits(max_storage_buffers=8))


def layer(x, filters):
    return ops.clip(ops.conv(x, ops.constant(whole(filters, x.shape[1], 3, 3, low=-1, high=1)), SAME), -3, 3)


def u_net(x):
    skip = layer(x, 8)
    weights, bias = ops.constant(whole(16, 8, 2, 2)), ops.constant(whole(8))
    up = ops.conv_transpose(layer(ops.pool("maximum", skip, HALVING), 16), weights, HALVING, bias=bias)
    return ops.reduce("add", layer(ops.concat([skip, up], 1), 8), [1])


def dense_block(x):
    x = layer(x, 8)
    for _ in range(3):
        x = ops.concat([x, layer(x, 8)], 1)
    return ops.reduce("add", x, [2, 3])


def split_and_joined(x):
    """Half of a tensor goes on through a residual block, and all of it into the concatenation."""
    both = layer(x, 16)
    half = ops.slice_axis(both, 1, 8, 16)
    return ops.reduce("add", ops.concat([both, layer(half, 8) + half], 1), [1]), both * 2


def joined_twice(x):
    shared = layer(x, 8)
    return [ops.reduce("add", ops.concat(parts, 1), [2]) for parts in ([shared, x, shared], [layer(shared, 8), shared])]


@pytest.mark.parametrize("network", [u_net, dense_block])
def test_no_copy_is_left(network):
    plan = plan_of(lambda pixels: network(ops.move_axis(pixels, -1, 1)), whole(2, 6, 4, 8), target=ROOMY)
    assert "map" not in names(plan)
    assert_no_hazards(plan)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("network", [u_net, dense_block, split_and_joined, joined_twice])
def test_results_are_right(device, network, half):
    check(make_engine(device, half=half), lambda pixels: network(ops.move_axis(pixels, -1, 1)), whole(2, 6, 4, 8))
