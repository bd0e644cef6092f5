"""Quantisation, quantised matmuls and convolutions, and packed storage."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.support.models import assert_same_outputs, single_node
from tests.support.operators import agrees, floats, integers, refuses, result
from vkinfer.onnx.lowerings.quantized.gguf import FORMATS

MICROSOFT = {"domain": "com.microsoft"}
f32, u8 = np.float32, np.uint8

needs_opset_29 = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="the onnx package predates opset 29")


def quantized(*shape, dtype=np.uint8, seed=0):
    return integers(0, 256, *shape, dtype=dtype, seed=seed)


def scales(*shape):
    return (abs(floats(*shape)) + 0.5).astype(f32) / f32(100)


@pytest.mark.parametrize("scale", [0.1, 0.3, 0.007, 3.0])
def test_quantize_divides_and_rounds_half_to_even(run, scale):
    halves = (np.arange(-140, 140, dtype=f32) + f32(0.5)) * f32(scale)
    x = np.concatenate([halves, np.nextafter(halves, f32(np.inf)), f32([np.inf, -np.inf, 1e30])])
    expected = (np.rint(x / f32(scale)) + 3).clip(-128, 127).astype(np.int8)
    np.testing.assert_array_equal(result(run, "QuantizeLinear", [x, f32(scale), np.int8(3)]), expected)


def test_the_last_block_may_be_short(run):
    agrees(run, "QuantizeLinear", [floats(2, 7), scales(2, 3), quantized(2, 3)], block_size=3)
    agrees(run, "DequantizeLinear", [quantized(7, 2), scales(3, 2), quantized(3, 2)], block_size=3, axis=0)


@pytest.mark.parametrize("x", [floats(5, 7), abs(floats(9)), np.zeros(4, f32)])
def test_dynamic_quantize(run, x):
    agrees(run, "DynamicQuantizeLinear", [x], outputs=3, atol=0)


def test_integer_sums_stay_exact_past_float32(run):
    a, b = integers(200, 256, 2, 3000, dtype=u8), integers(-128, -100, 3000, 3, dtype=np.int8)
    a_zero, b_zero = u8([1, 2]), np.int8([127, 126, 125])
    expected = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    np.testing.assert_array_equal(result(run, "MatMulInteger", [a, b, a_zero, b_zero]), expected, strict=True)


def test_quantized_conv_pads_with_the_zero_point_and_scales_each_filter(run):
    x, w, bias = quantized(1, 4, 5, 5), quantized(6, 2, 3, 3), integers(-999, 999, 6, dtype=np.int32)
    inputs = [x, f32(0.02), u8(120), w, scales(6), np.full(6, 128, u8), f32(0.1), u8(100), bias]
    agrees(run, "QLinearConv", inputs, group=2, pads=[1, 1, 1, 1], strides=[2, 1])


X = [quantized(2, 3, 4, 4), f32(0.0213), u8(120)]
Y = [f32(0.0171), u8(100)]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QLinearAdd", [*X, quantized(4), f32(0.0117), u8(7), f32(0.0531), u8(9)], {}),
        ("QLinearMul", [*X, quantized(4), f32(0.0117), u8(7), *Y], {}),
        ("QLinearSigmoid", [*X, f32(1 / 256), u8(0)], {}),
        ("QLinearLeakyRelu", [*X, *Y], {"alpha": 0.2}),
        ("QLinearConcat", [*Y, *X, quantized(2, 1, 4, 4), *Y], {"axis": 1}),
        ("QLinearGlobalAveragePool", [*X, *Y], {}),
        ("QLinearGlobalAveragePool", [*X, *Y], {"channels_last": 1}),
        ("QLinearAveragePool", [*X, *Y], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        (
            "QGemm",
            [quantized(2, 5), *X[1:], quantized(3, 5), scales(3), quantized(3), np.int32([5, -900, 70])],
            {"transB": 1},
        ),
        ("QGemm", [quantized(2, 5), *X[1:], quantized(5, 3), *Y, None, f32(0.11), u8(99)], {"alpha": 0.5}),
        (
            "MatMulIntegerToFloat",
            [quantized(2, 4, 5), quantized(5, 3), f32(0.1), scales(3), u8(9), quantized(3), floats(3)],
            {},
        ),
        ("DynamicQuantizeMatMul", [floats(2, 4, 5), quantized(5, 3), scales(3), quantized(3), floats(3)], {}),
    ],
)
def test_onnxruntimes_quantized_operators(run, op_type, inputs, attributes):
    agrees(run, op_type, inputs, **MICROSOFT, **attributes)


@pytest.mark.parametrize(
    ("bits", "zero_points"), [(4, None), (4, quantized(5, 2)), (4, floats(5, 3)), (8, quantized(5, 3))]
)
def test_matmul_with_weights_of_few_bits(run, bits, zero_points):
    inputs = [floats(2, 40), quantized(5, 3, 2 * bits), scales(5, 3), zero_points, None, floats(5)]
    agrees(run, "MatMulNBits", inputs, constants=[1, 2, 3, 5], K=40, N=5, bits=bits, block_size=16, **MICROSOFT)


@needs_opset_29
@pytest.mark.parametrize("output_type", [onnx.TensorProto.UINT8, onnx.TensorProto.UINT32])
@pytest.mark.parametrize(
    "grouping", [{"bits": 3}, {"bits": 8}, {"radix": 3, "group_size": 5}, {"radix": 7, "group_size": 22}]
)
def test_unpack_undoes_pack(run, grouping, output_type):
    x = integers(0, grouping.get("radix") or 2 ** grouping["bits"], 47, 2, dtype=u8)
    model, feeds = single_node("Pack", [x], axis=0, output_type=output_type, opset=29, **grouping)
    packed = run(model, feeds)
    assert_same_outputs(packed, ReferenceEvaluator(model).run(None, feeds))
    np.testing.assert_array_equal(result(run, "Unpack", [packed[0], np.int64(47)], axis=0, opset=29, **grouping), x)


@needs_opset_29
@pytest.mark.parametrize("name", FORMATS)
def test_gguf_blocks_decode_as_onnx_does(run, name):
    layout = FORMATS[name]
    model, feeds = single_node(
        "DequantizePacked", [quantized(6 * layout.size)], format=name, shape=[3, 2 * layout.values], opset=29
    )
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feeds)
    # Devices may flush subnormal scales, and fuse a product with the sum after it.
    assert_same_outputs(run(model, feeds), expected, rtol=1e-6, atol=1e-36)


def test_bad_operands_are_named():
    refuses("the scale has shape [4], but must have [3]", "QuantizeLinear", [floats(2, 3), scales(4)])
    refuses("must have [2, 2]", "DequantizeLinear", [quantized(2, 4), scales(2, 3)], block_size=2)
    refuses("the zero point has dtype int8", "DequantizeLinear", [quantized(2), f32(1), np.int8(0)])
    refuses("either bits, or both", "Pack", [quantized(2)], bits=2, radix=3, opset=29)
    refuses("9 values take 3 words", "Unpack", [quantized(2), np.int64(9)], bits=2, opset=29)
    refuses("takes 18 bytes", "DequantizePacked", [quantized(17)], format="gguf:q4_0", shape=[32], opset=29)
