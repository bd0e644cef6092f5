"""Normalisation layers."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.models import assert_same_outputs
from tests.support.operators import agrees, floats, refuses, result
from vkinfer.onnx.reference import run_reference


def batch_parameters(*shape):
    return [floats(*shape), floats(*shape, seed=1), floats(*shape, seed=2), abs(floats(*shape, seed=3))]


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 5), (0, 3, 2, 2)])
def test_batch_norm_of_any_rank(run, shape):
    agrees(run, "BatchNormalization", [floats(*shape), *batch_parameters(3)])


def test_batch_norm_with_parameters_for_each_position(run):
    agrees(run, "BatchNormalization", [floats(2, 3, 4), *batch_parameters(3, 4)], spatial=0, opset=7)


def test_batch_norm_trains_before_opset_14_when_asked_for_statistics(run):
    agrees(run, "BatchNormalization", [floats(2, 3, 4), *batch_parameters(3)], outputs=5, opset=9)


@pytest.mark.parametrize(("opset", "parameters"), [(18, 2), (21, 6)])
def test_group_norm_scales_groups_and_later_channels(run, opset, parameters):
    x, scale, bias = floats(2, 6, 5), floats(parameters), floats(parameters, seed=1)
    groups = x.reshape(2, 2, -1)
    unit = ((groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)).reshape(x.shape)
    expected = unit * scale.repeat(6 // parameters)[:, None] + bias.repeat(6 // parameters)[:, None]
    y = result(run, "GroupNormalization", [x, scale, bias], num_groups=2, opset=opset)
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("op_type", "parameters"),
    [("LayerNormalization", [np.ones(64)]), ("RMSNormalization", [np.ones(64)]), ("InstanceNormalization", [[1], [0]])],
)
def test_float16_squares_do_not_overflow(run, op_type, parameters):
    signs = np.float16([1, -1] * 32).reshape(1, 1, 64)
    y = result(run, op_type, [signs * 1000, *map(np.float16, parameters)], opset=23)
    np.testing.assert_allclose(y, signs, rtol=1e-3)


def test_instance_norm_with_a_large_mean(run):
    x = floats(1, 2, 500) + 1000
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(2, keepdims=True)) / np.sqrt(wide.var(2, keepdims=True) + 1e-5)
    y = result(run, "InstanceNormalization", [x, np.float32([1, 1]), np.float32([0, 0])])
    np.testing.assert_allclose(y, expected, atol=2e-3)


def test_local_response_with_an_even_window_reaches_further_up(run):
    x = floats(1, 4, 2, 2)
    squares = np.pad(x * x, [(0, 0), (0, 1), (0, 0), (0, 0)])
    expected = x / (1 + 0.5 / 2 * (squares[:, :-1] + squares[:, 1:])) ** 0.75
    np.testing.assert_allclose(result(run, "LRN", [x], size=2, alpha=0.5), expected, rtol=1e-5)


def test_bad_operands_are_named():
    x = floats(2, 3, 4)
    refuses("mean has shape [4], but must have [3]", "BatchNormalization", [x, *batch_parameters(4)])
    refuses("[5]", "LayerNormalization", [x, floats(5)])
    refuses("3 channels cannot form 2 groups", "GroupNormalization", [x, floats(3), floats(3)], num_groups=2)
    refuses("p is 3", "LpNormalization", [x], p=3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("op_type", "parameters", "attributes"),
    [
        ("BatchNormalization", batch_parameters(4), {}),
        ("GroupNormalization", batch_parameters(4)[:2], {"num_groups": 2}),
        ("LayerNormalization", batch_parameters(5)[:2], {}),
        ("LpNormalization", [], {}),
        ("LRN", [], {"size": 3}),
        ("MeanVarianceNormalization", [], {}),
    ],
)
def test_narrow_floats_keep_their_dtype_and_follow_float32(run, op_type, parameters, attributes, dtype):
    narrow = [part.astype(dtype) for part in (floats(2, 4, 3, 5) * 300, *parameters)]
    expected = result(run_reference, op_type, [part.astype(np.float32) for part in narrow], opset=22, **attributes)
    y = result(run, op_type, narrow, opset=22, **attributes)
    step = 2 * float(ml_dtypes.finfo(dtype).eps)
    assert_same_outputs([y], [expected.astype(dtype)], rtol=step, atol=step)
