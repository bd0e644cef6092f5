"""Arithmetic, activations and casts, where ONNX's node tests leave gaps."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tests.support.models import single_node
from tests.support.operators import agrees, floats, i64, refuses, result

EXTREMES = np.float32([-1e30, -300, -88, -20, -1, -1e-6, 0, 1e-6, 1, 20, 88, 300, 1e30])


@pytest.mark.parametrize(
    "op_type", ["Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish", "HardSwish", "Sigmoid", "Tanh", "Gelu", "Erf"]
)
def test_activations_survive_extreme_inputs(run, op_type):
    agrees(run, op_type, [EXTREMES], opset=20)


@pytest.mark.parametrize("op_type", ["Relu", "LeakyRelu", "Elu", "Selu", "Softplus", "Mish", "HardSigmoid", "Gelu"])
def test_activations_keep_nan(run, op_type):
    assert np.isnan(result(run, op_type, [np.float32([np.nan, 1])])).tolist() == [True, False]


def test_float16_gelu_does_not_overflow_in_its_cube(run):
    x = np.float16([-60000, -300, 300, 60000])
    np.testing.assert_array_equal(result(run, "Gelu", [x], approximate="tanh"), np.maximum(x, 0))


def test_float16_mean_does_not_overflow_in_its_sum(run):
    x = np.full(3, 60000, np.float16)
    np.testing.assert_array_equal(result(run, "Mean", [x, x, x]), x)


@pytest.mark.parametrize("bounds", [{}, {"min": -0.5}, {"max": 0.25}, {"min": -0.5, "max": 0.25}])
def test_clip_takes_attributes_before_opset_11(run, bounds):
    agrees(run, "Clip", [floats(3, 4)], opset=9, **bounds)


def test_clip_is_exact_for_int64(run):
    agrees(run, "Clip", [i64(-(2**62), 2**53 + 1, 2**62), np.int64(-(2**53) - 1), np.int64(2**53 + 3)])


@pytest.mark.parametrize(
    ("base", "exponent"),
    [
        (np.int32([3, -3, 7, 10]), np.float32([19, 3, 11, 9])),
        (np.int32([10, 17, 5]), np.float32([0.5, 1.5, -1])),
        (i64(3, -2, 7), np.int32([30, 41, 0])),
        (np.float32([-2, -2, 0.5]), i64(3, -2, 10)),
    ],
)
def test_power_mixes_dtypes(run, base, exponent):
    agrees(run, "Pow", [base, exponent])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_shifts_past_the_width_leave_the_sign(run, dtype):
    x, amount = np.array([-5, 5, -5, 5], dtype), np.array([64, 64, -1, 100], dtype)
    assert result(run, "BitShift", [x, amount], direction="RIGHT", opset=28).tolist() == [-1, 0, -1, 0]
    assert result(run, "BitShift", [x, amount], direction="LEFT", opset=28).tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("shapes", [((), ()), ((0, 3), (3,)), ((2, 1, 3), (4, 1)), ((1,), (2, 0))])
@pytest.mark.parametrize("op_type", ["Sub", "Greater", "Min"])
def test_scalars_and_empty_tensors_broadcast(run, op_type, shapes):
    agrees(run, op_type, [floats(*shapes[0]), floats(*shapes[1], seed=1)])


@pytest.mark.parametrize("to", [TensorProto.INT8, TensorProto.UINT16, TensorProto.BOOL, TensorProto.FLOAT16])
def test_casts_from_int64_wrap_or_overflow(run, to):
    agrees(run, "Cast", [i64(0, -1, 200, 70000, 2**32, -(2**40) - 3)], to=to)


@pytest.mark.parametrize(
    ("round_mode", "exponents"),
    [
        ("up", [0, 1, 1, 127, 128, 128, 254]),
        ("down", [0, 0, 0, 127, 127, 127, 254]),
        ("nearest", [0, 0, 1, 127, 127, 128, 254]),
    ],
)
def test_casts_to_powers_of_two_round_as_asked(run, round_mode, exponents):
    x = np.float32([0, 1.25 * 2.0**-127, 1.5 * 2.0**-127, 1, 1.25, 1.5, np.inf])
    y = result(run, "Cast", [x], to=TensorProto.FLOAT8E8M0, round_mode=round_mode, opset=24)
    assert y.dtype == ml_dtypes.float8_e8m0fnu
    assert y.view(np.uint8).tolist() == exponents


def test_dropout_in_training_scales_what_it_keeps(run):
    x = floats(100, 100)
    y, kept = run(*single_node("Dropout", [x, np.float32(0.25), np.bool_(True)], outputs=2, seed=3))
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    np.testing.assert_allclose(y, np.where(kept, x / 0.75, 0), rtol=1e-6)


def test_bad_operands_are_named():
    refuses("do not broadcast", "Add", [floats(2, 3), floats(4)])
    refuses("different dtypes", "Mul", [floats(2), i64(1, 2)])
    refuses("min must be a scalar", "Clip", [floats(2), floats(2)])
    refuses("slope has shape", "PRelu", [floats(3), floats(2, 3)])
    refuses("approximate is 'fast'", "Gelu", [floats(2)], approximate="fast")
    refuses("one width", "BitCast", [np.uint8([1])], to=TensorProto.UINT4, opset=26)
    refuses("ratio is 1.0", "Dropout", [floats(2), np.float32(1), np.bool_(True)], constants=[1])
