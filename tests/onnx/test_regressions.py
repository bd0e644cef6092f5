"""Small models that GPU runtimes are known to get wrong. The expected values come from NumPy or onnxruntime."""

import numpy as np
import pytest
from onnx.helper import make_node

import vkinfer
from tests.support.models import assert_same_outputs, make_model, onnxruntime_session
from tests.support.operators import agrees, floats, integers, result


def test_the_tanh_form_of_gelu_stays_finite_where_an_exponential_would_overflow(run):
    magnitudes = np.geomspace(10, 1e6, 21, dtype=np.float32)
    positive, negative = result(run, "Gelu", [np.stack([magnitudes, -magnitudes])], approximate="tanh")
    np.testing.assert_allclose(positive, magnitudes, rtol=1e-6)
    np.testing.assert_allclose(negative, 0, atol=1e-5)


def test_a_float16_global_average_does_not_overflow_in_its_sum(run):
    levels = np.float16([48, -900, 0.25]).reshape(1, 3, 1, 1)
    images = np.tile(levels, (1, 1, 96, 160))
    np.testing.assert_allclose(result(run, "GlobalAveragePool", [images]), levels, rtol=1e-3)


@pytest.mark.parametrize("width", [30, 1024])
def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(run, width):
    """In float32, `mean(x * x) - mean(x) ** 2` would lose this variance to cancellation."""
    signs = np.resize(np.float32([1, -1]), (2, width))
    x = signs + np.float32([[4096], [-3000]])
    normalised = result(run, "LayerNormalization", [x, np.ones(width, np.float32)])
    np.testing.assert_allclose(normalised, signs, atol=2e-3)


@pytest.mark.parametrize(("op_type", "extreme"), [("ArgMax", 9), ("ArgMin", -9)])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_that_lie_far_apart_in_a_long_row_are_broken_by_index(run, op_type, extreme, last):
    x = integers(-3, 4, 2, 6007, dtype=np.float32)
    x[0, 300::1400] = x[1] = extreme
    found = result(run, op_type, [x], axis=-1, keepdims=0, select_last_index=last)
    assert found.tolist() == ([5900, 6006] if last else [300, 0])


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_a_strided_convolution_puts_odd_padding_on_the_side_that_auto_pad_names(run, auto_pad):
    agrees(run, "Conv", [floats(2, 2, 10, 6), floats(3, 2, 3, 5)], strides=[2, 2], auto_pad=auto_pad)


@pytest.mark.parametrize("op_type", ["And", "Or", "Xor"])
def test_broadcast_booleans_need_not_fill_whole_words(run, op_type):
    agrees(run, op_type, [integers(0, 2, 5, 1, dtype=bool), integers(0, 2, 3, 1, 9, dtype=bool)])


def test_an_input_and_an_intermediate_result_may_also_be_outputs(run):
    nodes = [
        make_node("Abs", ["x"], ["magnitude"]),
        make_node("Add", ["magnitude", "x"], ["total"]),
        make_node("Identity", ["x"], ["copy"]),
    ]
    x = floats(5, 7)
    outputs = run(make_model(nodes, {"x": x}, ["magnitude", "copy", "total"]), {"x": x})
    assert_same_outputs(outputs, [abs(x), x, abs(x) + x], rtol=0, atol=0)


@pytest.mark.parametrize("visible", [slice(4), slice(2000, 2004), slice(-4, None)], ids=["start", "middle", "end"])
@pytest.mark.parametrize("logit", [-700, 700])
def test_softmax_of_a_long_row_that_is_almost_all_masked(run, visible, logit):
    """A thread that sees only -inf must not turn its partial sum into NaN by computing `-inf - -inf`."""
    x = np.full((1, 4100), -np.inf, np.float32)
    x[0, visible] = logit
    np.testing.assert_allclose(result(run, "Softmax", [x]), np.isfinite(x) / 4, atol=1e-6)


@pytest.mark.device
def test_float16_precision_survives_a_residual_stream_that_exceeds_its_range():
    """The inputs and outputs are small. Only the squares and the residual stream are too large for float16."""
    nodes = [
        make_node("MatMul", ["x", "expand"], ["hidden"]),
        make_node("Relu", ["hidden"], ["active"]),
        make_node("Mul", ["active", "active"], ["squared"]),
        make_node("MatMul", ["squared", "contract"], ["update"]),
        make_node("Add", ["update", "x"], ["stream"]),
        make_node("LayerNormalization", ["stream", "scale"], ["y"]),
    ]
    feeds = {"x": floats(6, 48)}
    for expand_gain, contract_gain in [(4, 50), (60, 1)]:
        weights = {"expand": floats(48, 96) * expand_gain, "contract": floats(96, 48) * contract_gain}
        assert abs(np.maximum(feeds["x"] @ weights["expand"], 0) ** 2 @ weights["contract"]).max() > 65504
        model = make_model(nodes, feeds, constants=weights | {"scale": np.ones(48, np.float32)})
        with vkinfer.InferenceSession(model, precision="float16") as session:
            assert_same_outputs(session.run(None, feeds), onnxruntime_session(model).run(None, feeds), atol=2e-2)
