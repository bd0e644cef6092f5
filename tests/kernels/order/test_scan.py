"""Cumulative and segmented scans against the reference."""

import numpy as np
import pytest

from tests.support.random_arrays import floats, integers
from vkinfer import ops
from vkinfer.core.dtypes import BFLOAT16


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2,), 0), ((3, 128), 1), ((3, 129, 5), 1), ((4097, 3), 0), ((1_000_003,), 0), ((9001, 2), 1)],
    ids=str,
)
def test_running_sum_with_any_number_of_levels(check_with_low_limits, shape, axis):
    check_with_low_limits(lambda x: ops.cumulative("add", x, axis), integers(-9, 9, shape))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16, np.int8, np.uint16, np.int64], ids=str)
@pytest.mark.parametrize("function", ["add", "multiply", "minimum", "maximum"])
def test_scan_of_every_dtype_restarts_at_labels(check_with_low_limits, function, dtype):
    labels = np.sort(np.concatenate([integers(0, 900, 3000), np.full(2500, 400, np.int32)]))
    x = integers(0, 2, (3, labels.size)) * 2 - 1 if function == "multiply" else integers(-99, 99, (3, labels.size))
    check_with_low_limits(
        lambda x, labels: ops.cumulative(function, ops.transpose(x, (1, 0)), 0, labels), x.astype(dtype), labels
    )


def test_running_log_sum_exp_is_stable_and_keeps_special_values(check_with_low_limits):
    x = floats(4, 300) * 200
    x[1, :140], x[2, [50, 200]], x[3, [9, 150]] = -np.inf, np.inf, (np.inf, np.nan)
    check_with_low_limits(lambda x: ops.cumulative("logaddexp", x, 1), x, tolerance=1e-5)
