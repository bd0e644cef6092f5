"""Reshapes that need a copy. It leaves the channels last, if they were."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.graphs import check, check_as_sizes_change, make_engine, plan_of, whole
from tests.support.plans import names
from vkinfer import ops

CHANNELS = 16


def pointwise(image):
    """A 1 x 1 convolution of [batch, channels, height, width], with its result's channels last."""
    return ops.matmul(ops.move_axis(image, 1, -1), ops.constant(whole(CHANNELS, CHANNELS)))


def merge_windows(windows):
    """From [batch, rows, columns, 2, 3, channels] to an image with its channels first, as in MaxViT."""
    batch, rows, columns = windows.shape[:3]
    projected = ops.transpose(ops.matmul(windows, ops.constant(whole(CHANNELS, CHANNELS))), (0, 5, 1, 3, 2, 4))
    return pointwise(ops.reshape(projected, (batch, CHANNELS, rows * 2, columns * 3)))


def shuffle(pixels):
    batch, height, width, _ = pixels.shape
    groups = ops.reshape(ops.move_axis(pixels, -1, 1), (batch, 2, CHANNELS // 2, height, width))
    return ops.move_axis(ops.reshape(ops.move_axis(groups, 1, 2), (batch, CHANNELS, height, width)), 1, -1)


def windows(rows):
    return [whole(2, rows, 4, 2, 3, CHANNELS)]


def test_the_kernel_before_merged_windows_stores_them_in_place(device):
    assert names(plan_of(merge_windows, *windows(5))) == ["matmul", "matmul"]
    check_as_sizes_change(make_engine(device), merge_windows, windows, [(5,), (6,), (7,)])


def test_a_shuffle_of_channels_is_one_copy(device):
    pixels = whole(2, 5, 6, CHANNELS)
    assert names(plan_of(shuffle, pixels)) == ["map"]
    check(make_engine(device), shuffle, pixels)


@st.composite
def regroupings(draw):
    """A shape, an order of its axes, and a shape that divides the same factors between other axes."""
    factors = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=3, max_size=5))

    def grouped(sizes):
        cuts = sorted(draw(st.lists(st.integers(1, len(sizes) - 1), min_size=2, max_size=4)))
        return [sizes[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(sizes)], strict=True)]

    axes = grouped(factors)
    order = draw(st.permutations(range(len(axes))))
    after = grouped([size for axis in order for size in axes[axis]])
    return list(map(math.prod, axes)), order, list(map(math.prod, after))


@settings(max_examples=150)
@given(regroupings())
def test_any_reshape_keeps_the_order_of_the_elements(device, regrouping):
    before, order, after = regrouping
    x = np.arange(math.prod(before), dtype=np.float32).reshape(before)
    check(make_engine(device), lambda x: ops.reshape(ops.transpose(x, order), after), x)
