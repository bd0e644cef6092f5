"""Tensors that are stored inside the concatenation that reads them."""

import pytest

from tests.support.graphs import check, check_as_sizes_change, make_engine, plan_of, whole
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


def listed_block(x, layers=4, growth=8, backwards=False):
    """Each layer joins the list of all features anew, as ESRGAN and DenseNet do."""
    features = [layer(x, 8)]
    for _ in range(layers):
        features.append(layer(ops.concat(features[::-1] if backwards else features, 1), growth))
    return ops.reduce("add", ops.concat(features[::-1] if backwards else features, 1), [1])


def prepending_block(x):
    return listed_block(x, backwards=True)


def unaligned_block(x):
    return listed_block(x, layers=3, growth=3)


def split_stage(x):
    """YOLO joins both halves of a tensor, and a chain of blocks on the second."""
    parts = ops.split(layer(x, 16), [8, 8], 1)
    for _ in range(2):
        parts.append(parts[-1] + layer(parts[-1], 8))
    return ops.reduce("add", ops.concat(parts, 1), [1])


def near_misses(x):
    """Concatenations that share parts, or slice one tensor, but in another order or along another axis."""
    a, b, c = (x * factor for factor in (2, 3, 5))
    low, middle, high = ops.split(a, [2, 2, 4], 1)
    joins = [([a, b], 1), ([a, b, c], 2), ([b, a, c], 1), ([a, b, a, b], 1), ([a, b, c], 1), ([c, a, b, c], 1)]
    joins += [([middle, low, high], 1), ([low, high, high], 1), ([low, middle, low], 2), ([low, middle, high, b], 1)]
    return tuple(ops.concat(parts, axis) for parts, axis in joins)


def merged_patches(x, corners=((0, 0), (1, 0), (0, 1), (1, 1))):
    crops = [ops.slice_axis(ops.slice_axis(x, 2, top, top - 2, 2), 3, left, left - 2, 2) for top, left in corners]
    return ops.reduce("maximum", ops.concat(crops, 1), [2, 3])


def patches_out_of_order(x):
    return merged_patches(x, ((0, 0), (1, 0), (1, 1), (0, 1))), merged_patches(x, ((0, 0), (0, 1), (1, 0)))


def on_pixels(network):
    return lambda pixels: network(ops.move_axis(pixels, -1, 1))


def test_a_dense_block_takes_three_launches_for_two_convolutions():
    def dense_net(x):
        features = [layer(x, 8)]
        for seed in range(12):
            joined = ops.concat(features, 1)
            normalised = ops.maximum(joined * ops.constant(whole(joined.shape[1], 1, 1, seed=seed)), 0)
            features.append(layer(layer(normalised, 16), 8))
        return ops.reduce("add", ops.concat(features, 1), [2, 3])

    plan = plan_of(on_pixels(dense_net), whole(1, 6, 4, 8), target=ROOMY)
    assert sum(launch.cost.name.startswith("map") for launch in plan.launches) == 12
    assert_no_hazards(plan)


def test_slices_whose_offsets_form_a_grid_are_read_at_once():
    assert names(plan_of(on_pixels(merged_patches), whole(2, 6, 6, 8), target=ROOMY)) == ["reduce"]


@pytest.mark.parametrize("network", [u_net, dense_block, listed_block, prepending_block, split_stage])
def test_no_copy_is_left(network):
    plan = plan_of(lambda pixels: network(ops.move_axis(pixels, -1, 1)), whole(2, 6, 4, 8), target=ROOMY)
    assert "map" not in names(plan)
    assert_no_hazards(plan)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("network", [u_net, dense_block, split_and_joined, joined_twice])
def test_results_are_right(device, network, half):
    check(make_engine(device, half=half), lambda pixels: network(ops.move_axis(pixels, -1, 1)), whole(2, 6, 4, 8))


@pytest.mark.parametrize("network", [prepending_block, unaligned_block, near_misses, patches_out_of_order])
def test_other_orders_and_widths_are_right(device, network):
    check(make_engine(device), on_pixels(network), whole(2, 6, 6, 8))


@pytest.mark.slow
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("network", [listed_block, split_stage, merged_patches])
def test_shared_buffers_are_right_as_sizes_change(device, network, half):
    engine, points = make_engine(device, half=half), [(2, 6, 6), (3, 8, 10), (2, 10, 8)]
    check_as_sizes_change(engine, on_pixels(network), lambda *sizes: [whole(*sizes, 8)], points)
