"""Opsets before 7, and the experimental operators."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from tests.support.models import assert_matches_onnxruntime, make_model, single_node
from tests.support.operators import agrees, floats, i64, refuses, result
from vkinfer.onnx.reference import run_reference

X = floats(2, 3, 4, 5)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Affine", {}),
        ("Affine", {"alpha": 2.0, "beta": -1.0}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 60.0}),
        ("ThresholdedRelu", {"alpha": 0.5}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 0, 2, 1]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
        ("MemcpyToHost", {}),
    ],
)
@pytest.mark.parametrize("opset", [1, 8])
def test_experimental_operators(run, op_type, attributes, opset):
    agrees(run, op_type, [X], opset=opset, **attributes)


def test_dynamic_slice(run):
    agrees(run, "DynamicSlice", [X, i64(1, -3), i64(9, -1), i64(1, 3)], opset=9)


def test_given_tensor_fill():
    def fill(inputs, **attributes):
        return result(run_reference, "GivenTensorFill", inputs, opset=8, values=[1.0, 2.0], **attributes).tolist()

    assert fill([], shape=[2, 1]) == [[1], [2]]
    assert fill([floats(1)], extra_shape=[2]) == fill([i64(1, 2)], input_as_shape=1) == [[1, 2]]


def test_attributes_that_do_not_fit_are_refused():
    refuses("do not fit an input", "Crop", [X], opset=8, border=[3, 0, 3, 0])
    refuses("3 channels", "ImageScaler", [X], opset=8, bias=[1.0])
    refuses("from axis 3 on", "Add", [X, floats(3, 4)], opset=6, broadcast=1, axis=3)
    refuses("to is 'REAL'", "Cast", [X], opset=1, to="REAL")


def test_initializers_need_not_be_inputs(run, tmp_path):
    nodes = [make_node("Reshape", ["x", "shape"], ["rows"]), make_node("MatMul", ["rows", "w"], ["y"])]
    model = make_model(nodes, {"x": X}, constants={"shape": i64(2, 60), "w": floats(60, 100)}, opset=5)
    model.ir_version = 3
    onnx.save(model, tmp_path / "old.onnx")
    assert_matches_onnxruntime(tmp_path / "old.onnx", {"x": X}, run=run)


def test_the_first_formats_imply_opset_1():
    model, feeds = single_node("Reshape", [X], shape=[0, -1], consumed_inputs=[0])
    model.ir_version = 2
    del model.opset_import[:]
    np.testing.assert_array_equal(run_reference(model, feeds)[0], X.reshape(2, -1))


C = np.float32([1, 2, 3])
CHANNELS = C[:, None, None]


@pytest.mark.parametrize(
    ("op_type", "opset", "others", "attributes", "expected"),
    [
        ("Add", 6, [X], {}, X + X),
        ("Sub", 6, [C], {"broadcast": 1, "axis": 1}, X - CHANNELS),
        ("Mul", 1, [X[0, 0]], {"broadcast": 1}, X * X[0, 0]),
        ("Pow", 1, [C], {"broadcast": 1, "axis": 1}, X**CHANNELS),
        ("Greater", 1, [C], {"broadcast": 1, "axis": 1}, X > CHANNELS),
        ("PRelu", 6, [C], {}, np.where(X < 0, X * CHANNELS, X)),
        ("Dropout", 6, [], {"is_test": 1}, X),
        ("BatchNormalization", 6, [C, C, C, C * C], {"is_test": 1, "spatial": 0, "epsilon": 0.0}, X),
        ("Cast", 1, [], {"to": "INT32"}, X.astype(np.int32)),
        ("Concat", 1, [X], {}, np.concatenate([X, X], 1)),
        ("Split", 1, [np.float32([2])], {}, X),
        ("Tile", 1, [np.float32(2), np.float32(3)], {}, np.tile(X, 2)),
        ("Pad", 1, [], {"paddings": [0, 0, 0, 1, 0, 0, 0, 2]}, np.pad(X, [(0, 0)] * 3 + [(1, 2)])),
        ("Upsample", 1, [], {"height_scale": 2.0, "width_scale": 3.0}, X.repeat(2, 2).repeat(3, 3)),
        ("GlobalLpPool", 1, [], {"p": 1.0}, abs(X).sum((2, 3), keepdims=True)),
    ],
)
def test_first_versions(op_type, opset, others, attributes, expected):
    y = result(run_reference, op_type, [X, *others], opset=opset, **attributes)
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_first_recurrent_layers(op_type, gates):
    inputs = [floats(3, 2, 4), floats(1, gates * 5, 4), floats(1, gates * 5, 5), None, np.int32([3, 2])]
    old = result(run_reference, op_type, inputs, opset=1, hidden_size=5, output_sequence=1)
    np.testing.assert_array_equal(old, result(run_reference, op_type, inputs, hidden_size=5))


def test_clip_of_opset_6_is_finite_by_default(run):
    agrees(run, "Clip", [np.float32([-np.inf, 1, np.inf])], opset=6, min=0.0)
