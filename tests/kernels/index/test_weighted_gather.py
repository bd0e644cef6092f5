"""The weighted gather against the reference."""

import pytest

from tests.support.random_arrays import floats, integers
from vkinfer import ops


@pytest.mark.parametrize(
    ("shape", "axis", "taps"), [((3, 9, 8), 1, 2), ((3, 9, 5), 1, 4), ((7, 9), 1, 3), ((9, 4), 0, 2500)], ids=str
)
@pytest.mark.parametrize("function", ["add", "maximum"])
def test_weighted_gather_skips_missing_taps(check_with_low_limits, shape, axis, taps, function):
    def weighted_gather(table, indices, weights):
        return ops.relu(ops.weighted_gather(table, indices, weights, axis, function) + 1)

    check_with_low_limits(
        weighted_gather, floats(*shape), integers(-2, 11, (11, taps)), floats(11, taps), tolerance=1e-4
    )
