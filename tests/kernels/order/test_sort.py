"""Sorting and top-k against the reference."""

import numpy as np
import pytest

from tests.support.random_arrays import floats, integers
from vkinfer import ops


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((2,), 2),
        ((700, 5), 3),
        ((3, 1024), 1024),
        ((3, 1025), 1025),
        ((2, 5001), 1),
        ((1, 50_257), 50),
        ((2, 20_001), 1500),
        ((70_007,), 70_007),
    ],
    ids=str,
)
def test_sort_is_stable_at_every_size(check_with_low_limits, shape, count):
    keys = ~integers(0, 5000, shape, np.uint32)  # the greatest of them equal the padding
    check_with_low_limits(lambda x: ops.argsort(x, count=count), keys)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bool, np.int8, np.int32, np.int64, np.uint64], ids=str)
def test_sort_orders_every_dtype(check_with_low_limits, dtype):
    if np.dtype(dtype).kind == "f":
        x = np.concatenate([floats(1500), [0, -0.0, np.inf, np.nan, -np.inf, -np.nan, 1e-42, 0]]).astype(dtype)
    else:
        x = (integers(-3, 3, 1500, np.int64) * (2**33 - 1) + floats(1500).astype(np.int64)).astype(dtype)
    np.testing.assert_array_equal(check_with_low_limits(ops.argsort, x), np.argsort(x, kind="stable"))
