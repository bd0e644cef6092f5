"""Models whose weights alone are quantised: they agree with onnxruntime, and stay small on the device."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import vkinfer
from tests.support.graphs import normal, whole
from tests.support.models import assert_same_outputs, make_model, onnxruntime_session, single_node
from tests.support.operators import refuses
from vkinfer.onnx.reference import run_reference

K, N = 200, 96
MICROSOFT = "com.microsoft"


def random_bytes(*shape, seed=0):
    return whole(*shape, dtype=np.uint8, seed=seed, low=0, high=255)


def scales_of(*shape):
    return ((abs(normal(*shape)) + 0.5) / 200).astype(np.float32)


def bytes_held(model, *all_feeds, tolerance=1e-4):
    """Compare the reference and the device with onnxruntime. Return the bytes of constants on the device."""
    with vkinfer.InferenceSession(model) as session:
        for feeds in all_feeds:
            expected = onnxruntime_session(model).run(None, feeds)
            for actual in (run_reference(model, feeds), session.run(None, feeds)):
                assert_same_outputs(actual, expected, rtol=tolerance, atol=tolerance)
        return session.runner.engine.weights.uploaded_bytes


def one_row_and_many(dtype=np.float32):
    return [{"x0": normal(1, rows, K, dtype=dtype)} for rows in (1, 19)]


def n_bits(bits, block, zeros, dtype=np.float32):
    blocks = -(-K // block)
    zero_points = {"none": None, "packed": random_bytes(N, -(-blocks * bits // 8)), "float": 5 + normal(N, blocks)}
    weights = [random_bytes(N, blocks, block * bits // 8), scales_of(N * blocks).astype(dtype), zero_points[zeros]]
    inputs = [normal(1, 1, K, dtype=dtype), *weights, None, normal(N, dtype=dtype)]
    sizes = {"K": K, "N": N, "bits": bits, "block_size": block}
    return single_node("MatMulNBits", inputs, constants=range(1, 6), domain=MICROSOFT, **sizes)[0]


@pytest.mark.device
@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 32, "none"), (4, 16, "packed"), (4, 128, "float"), (8, 32, "none"), (8, 64, "packed"), (2, 32, "none")],
)
def test_matmul_n_bits(bits, block, zeros):
    blocks = -(-K // block)
    held = bytes_held(n_bits(bits, block, zeros), *one_row_and_many())
    assert held == N * (blocks * (block * bits // 8 + (4 if zeros == "none" else 8)) + 4)


@pytest.mark.device
def test_matmul_n_bits_in_float16():
    held = bytes_held(n_bits(4, 32, "packed", np.float16), *one_row_and_many(np.float16), tolerance=5e-3)
    assert held < 0.4 * 2 * K * N


def test_blocks_too_small_for_the_kernels_become_floats():
    inputs = [np.eye(4, dtype=np.float32), np.uint8([[[0x98], [0x0F]]]), np.float32([2, 3]), np.uint8([0x17])]
    model, feeds = single_node("MatMulNBits", inputs, constants=[1, 2, 3], domain=MICROSOFT, K=4, N=1, block_size=2)
    assert run_reference(model, feeds)[0].ravel().tolist() == [2, 4, 42, -3]


def test_a_k_that_does_not_fit_is_named():
    inputs, sizes = [normal(2, 30), random_bytes(3, 1, 16), scales_of(3)], {"K": 32, "N": 3, "block_size": 32}
    refuses("A has shape [2, 30], but K is 32", "MatMulNBits", inputs, domain=MICROSOFT, **sizes)


def dequantized_matmul(dtype, shape, zeros, transposed, floats=np.float32, **attributes):
    """The scales have `shape`, if the weights are [K, N]."""
    info = ml_dtypes.iinfo(dtype)
    quantized, zero_points = (whole(*sizes, low=info.min, high=info.max).astype(dtype) for sizes in ((K, N), shape))
    constants = {"quantized": quantized, "scale": scales_of(*shape).astype(floats)} | (
        {"zero": zero_points} if zeros else {}
    )
    if transposed:
        constants = {name: array.T.copy() for name, array in constants.items()}
        attributes["axis"] = 1 - attributes["axis"]
    nodes = [
        helper.make_node("DequantizeLinear", list(constants), ["weights"], **attributes),
        helper.make_node("Gemm", ["x", "weights"], ["y"], transB=int(transposed)),
    ]
    return make_model(nodes, {"x": normal(1, K, dtype=floats)}, constants=constants)


@pytest.mark.device
@pytest.mark.parametrize(
    ("dtype", "shape", "zeros", "transposed", "attributes", "max_bits"),
    [
        (ml_dtypes.int4, (7, N), False, False, {"axis": 0, "block_size": 32}, 6),
        (ml_dtypes.uint4, (5, N), True, True, {"axis": 0, "block_size": 40}, 6),
        (ml_dtypes.uint4, (2, N), True, False, {"axis": 0, "block_size": 128}, 6),
        (ml_dtypes.int4, (N,), True, False, {"axis": 1}, 6),
        (np.int8, (N,), False, True, {"axis": 1}, 10),
        (np.uint8, (), True, False, {}, 10),
        (np.uint8, (N,), False, False, {"axis": 1}, 10),
        (np.int8, (13, N), True, False, {"axis": 0, "block_size": 16}, 13),
        # The weights become floats if the scale changes at every index of K, or if blocks are not multiples of eight.
        (np.int8, (K,), True, False, {"axis": 0}, 32),
        (np.int8, (K, 3), False, False, {"axis": 1, "block_size": 32}, 32),
        (ml_dtypes.int4, (10, N), False, False, {"axis": 0, "block_size": 20}, 32),
    ],
)
def test_dequantize_linear_before_a_matmul(dtype, shape, zeros, transposed, attributes, max_bits):
    model = dequantized_matmul(dtype, shape, zeros, transposed, **attributes)
    held = bytes_held(model, *({"x": normal(rows, K)} for rows in (1, 19)))
    assert 8 * held <= max_bits * K * N


def test_dequantised_weights_keep_a_cast_that_rounds(run):
    nodes = [
        helper.make_node("DequantizeLinear", ["quantized", "scale"], ["exact"]),
        helper.make_node("Cast", ["exact"], ["narrow"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", ["narrow"], ["weights"], to=TensorProto.FLOAT),
        helper.make_node("MatMul", ["x", "weights"], ["y"]),
    ]
    feeds, constants = (
        {"x": np.ones((1, 64), np.float32)},
        {"quantized": np.ones((64, 512), np.int8), "scale": np.float32(2049)},
    )
    np.testing.assert_array_equal(run(make_model(nodes, feeds, constants=constants), feeds)[0], 64 * 2048)


@pytest.mark.device
def test_dequantize_linear_to_float16():
    model = dequantized_matmul(ml_dtypes.uint4, (7, N), True, False, np.float16, axis=0, block_size=32)
    held = bytes_held(model, *({"x": normal(rows, K, dtype=np.float16)} for rows in (1, 19)), tolerance=5e-3)
    assert held == N * 7 * (16 + 2 + 2)


@pytest.mark.device
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_a_table_of_four_bits_takes_half_a_byte_an_element(dtype):
    info = ml_dtypes.iinfo(dtype)
    table, zero_points = (whole(300, width, low=info.min, high=info.max).astype(dtype) for width in (128, 2))
    inputs = [table, np.int64([[299, -300, 7]]), scales_of(300, 2), zero_points]
    model, feeds = single_node("GatherBlockQuantized", inputs, constants=[0, 2, 3], domain=MICROSOFT, block_size=64)
    assert bytes_held(model, feeds) < 0.7 * table.size


@pytest.mark.device
def test_a_packed_table_that_is_tied_to_the_last_matmul_is_on_the_device_once():
    node, sizes = helper.make_node, {"domain": MICROSOFT, "bits": 4, "block_size": 32}
    nodes = [
        node("Reshape", ["quantized", "rows"], ["table"]),
        node("GatherBlockQuantized", ["table", "tokens", "scales"], ["x"], **sizes),
        node("MatMulNBits", ["x", "quantized", "scales"], ["y"], K=64, N=300, **sizes),
    ]
    constants = {"quantized": random_bytes(300, 2, 16), "scales": scales_of(300, 2), "rows": [300, 32]}
    model = make_model(nodes, {"tokens": np.int64([[0]])}, constants=constants)
    held = bytes_held(model, {"tokens": np.int64([[299]])}, {"tokens": np.arange(12)[None]})
    assert held < 1.25 * 300 * (32 + 8)
