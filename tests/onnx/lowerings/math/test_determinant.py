"""Det against NumPy's."""

import numpy as np
import pytest

from tests.support.cases import normal
from tests.support.models import assert_same_outputs, single_node


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 4, 4), (9, 9), (0, 3, 3), (2, 0, 0)], ids=str)
def test_determinant(shape, run):
    x = normal(*shape)
    assert_same_outputs(run(*single_node("Det", [x])), [np.asarray(np.linalg.det(x))])


def test_zero_pivots_are_swapped_or_give_zero(run):
    x = np.float32([[[0, 2, 0], [3, 0, 0], [0, 0, 1]], [[0, 1, 2], [0, 3, 4], [0, 5, 6]]])
    assert run(*single_node("Det", [x]))[0].tolist() == [-6, 0]
