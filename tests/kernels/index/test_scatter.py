"""Scatters, and the inverse index that they use, against the reference."""

import numpy as np
import pytest

from tests.support.random_arrays import floats, integers
from vkinfer import ops


@pytest.mark.parametrize(("count", "length"), [(1, 1), (1000, 37), (5, 100_001), (90_000, 1000)])
def test_inverse_index_finds_the_last_position_and_drops_out_of_range(check_with_low_limits, count, length):
    targets = integers(-3, length + 3, count)
    targets[: count // 2 : 7] = 2**31 - 1
    check_with_low_limits(lambda targets: ops.invert(targets, length), targets)


@pytest.mark.parametrize("function", [None, "add", "maximum"])
def test_scatter_with_many_collisions_agrees_with_a_loop(check_with_low_limits, function):
    x, targets, updates = floats(50, 3).round(), integers(-2, 45, 20_000), floats(20_000, 3).round()
    expected = x.copy()
    for target, update in zip(targets[targets >= 0], updates[targets >= 0], strict=True):
        expected[target] = update if function is None else getattr(np, function)(expected[target], update)
    np.testing.assert_array_equal(
        check_with_low_limits(lambda *values: ops.scatter(*values, function), x, targets, updates), expected
    )


def test_true_positions_of_a_long_mask(check_with_low_limits):
    mask = floats(200_003) > 1
    np.testing.assert_array_equal(check_with_low_limits(ops.true_positions, mask), np.flatnonzero(mask))
