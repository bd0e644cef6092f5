"""The forms in which exporters write a rotary embedding."""

import pytest

from tests.support.graphs import check, make_engine, normal, plan_of, whole, with_outliers
from tests.support.kernel_choices import LARGE, assert_symbolic
from tests.support.plans import names
from vkinfer import ops
from vkinfer.kernels.base.task import Target


def stacked(a, b, axis=-1):
    return ops.concat([ops.unsqueeze(a, [axis]), ops.unsqueeze(b, [axis])], axis)


def every_other(x, start):
    return ops.slice_axis(x, -1, start, None, 2)


def unbound(x):
    pairs = ops.reshape(x, (*x.shape[:-1], 4, 2))
    return stacked(-ops.index_axis(pairs, -1, 1), ops.index_axis(pairs, -1, 0))


SWAPS = {
    "halves": lambda x: ops.concat([-ops.slice_axis(x, -1, 4, 8), ops.slice_axis(x, -1, 0, 4)], -1),
    "strided pairs": lambda x: stacked(-every_other(x, 1), every_other(x, 0)),
    "unbound pairs": unbound,
}
OTHERS = {
    "not swapped": lambda x: stacked(-every_other(x, 0), every_other(x, 1)),
    "not interleaved": lambda x: stacked(-every_other(x, 1), every_other(x, 0), -2),
    "two tensors": lambda x: stacked(-every_other(x, 1), every_other(x + 1, 0)),
    "interleaved halves": lambda x: stacked(-ops.slice_axis(x, -1, 1, 5), ops.slice_axis(x, -1, 0, 4)),
}


def rotation(swap):
    cosines, sines = (ops.constant(whole(8, seed=seed, low=1)) for seed in (0, 1))
    return lambda x: x * cosines + ops.reshape(swap(x), x.shape) * sines


@pytest.mark.parametrize("form", SWAPS)
def test_a_rotation_is_one_launch(device, form):
    function = rotation(SWAPS[form])
    assert names(plan_of(function, normal(3, 5, 8), target=Target(LARGE))) == ["map"]
    check(make_engine(device), function, with_outliers(whole(3, 5, 8)))
    assert_symbolic(make_engine(device), function, lambda n: [whole(3, n, 8)], 0)


@pytest.mark.parametrize("form", OTHERS)
def test_other_shuffles_keep_their_results(device, form):
    check(make_engine(device), rotation(OTHERS[form]), whole(3, 5, 8))
