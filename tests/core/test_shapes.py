import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vkinfer.core import shapes
from vkinfer.core.errors import ShapeError


@given(st.lists(st.lists(st.integers(0, 3), max_size=3).map(tuple), min_size=1, max_size=3))
def test_broadcasting_agrees_with_numpy(given_shapes):
    try:
        expected = np.broadcast_shapes(*given_shapes)
    except ValueError:
        with pytest.raises(ShapeError, match="do not broadcast"):
            shapes.broadcast_shapes(*given_shapes)
    else:
        assert shapes.broadcast_shapes(*given_shapes) == expected


def test_axes_count_from_either_end_once():
    assert shapes.normalize_axes([-1, 0], 3) == (2, 0)
    with pytest.raises(ShapeError, match="twice"):
        shapes.normalize_axes([-1, 2], 3)
    for axis in (-4, 3):
        with pytest.raises(ShapeError, match=f"axis {axis} is out of range for rank 3"):
            shapes.normalize_axis(axis, 3)


def test_rounding():
    assert [shapes.next_power_of_two(n) for n in range(6)] == [1, 1, 2, 4, 4, 8]
    assert [shapes.round_up(n, 4) for n in (0, 1, 4, 5)] == [0, 4, 4, 8]
