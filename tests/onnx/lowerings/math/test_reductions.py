"""Reductions, the softmax family and the losses."""

import numpy as np
import pytest

from tests.support.operators import agrees, floats, i64, integers, refuses, result

REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_axes_are_an_attribute_in_old_opsets(run, name):
    agrees(run, f"Reduce{name}", [abs(floats(2, 3, 4))], axes=[-1, 0], keepdims=0, opset=11)


@pytest.mark.parametrize("name", ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare"])
def test_integers_reduce_to_integers(run, name):
    agrees(run, f"Reduce{name}", [integers(-9, 9, 3, 5, dtype=np.int32), i64(1)])


def test_int64_sums_are_exact(run):
    assert result(run, "ReduceSum", [i64(2**60, 1, -(2**33), 2)], keepdims=0) == 2**60 + 3 - 2**33


@pytest.mark.parametrize(
    ("name", "expected"), [("Mean", 300), ("L2", 30000), ("LogSum", 14.914), ("LogSumExp", 309.21)]
)
def test_float16_intermediates_do_not_overflow(run, name, expected):
    assert result(run, f"Reduce{name}", [np.full(10000, 300, np.float16)]) == pytest.approx(expected, rel=1e-3)


def test_log_sum_exp_of_infinities(run):
    x = np.float32([[-np.inf, -np.inf], [np.inf, 0], [-np.inf, 3]])
    np.testing.assert_allclose(result(run, "ReduceLogSumExp", [x, i64(1)], keepdims=0), [-np.inf, np.inf, 3], 1e-6)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 4)])
def test_softmax_flattens_only_before_opset_13(run, op_type, opset, shape):
    agrees(run, op_type, [floats(*shape) * 30], axis=1, opset=opset)


def test_an_ignored_target_may_lie_out_of_range_and_hide_an_infinity(run):
    x = np.float32([[-np.inf, -1], [-2, -3]])
    assert result(run, "NegativeLogLikelihoodLoss", [x, i64(-100, 1)], ignore_index=-100) == 3


def test_bad_operands_are_named():
    refuses("axis 2 is out of range", "ReduceSum", [floats(2, 3), i64(2)])
    refuses("an empty axis has no maximum", "ArgMax", [floats(0, 3)])
    refuses("axis 3 is out of range", "Softmax", [floats(2, 3)], axis=3)
    refuses("target 3 is out of range", "SoftmaxCrossEntropyLoss", [floats(2, 3), i64(0, 3)])
    refuses("target has shape [3]", "NegativeLogLikelihoodLoss", [floats(2, 3), i64(0, 1, 2)])
