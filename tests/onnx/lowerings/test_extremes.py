"""Operands at the edge of a dtype's range, or of the ranks that a kernel takes."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support.models import run_on_device
from tests.support.operators import agrees, floats, i64, result
from vkinfer.onnx.reference import run_reference

f16 = np.float16


def test_floats_outside_a_small_integer_wrap():
    y = result(run_reference, "Cast", [np.float32([-9, -8, 7.5, 8, 15])], to=TensorProto.INT4)
    assert y.astype(int).tolist() == [7, -8, 7, -8, -1]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_a_mean_of_integers_whose_sum_overflows(dtype):
    most = np.iinfo(dtype).max
    assert result(run_reference, "ReduceMean", [dtype([most, most - 2, most - 4])]).tolist() == [most - 2]


def test_float16_does_not_overflow_inside_one_operator():
    assert result(run_reference, "Sum", [f16(6e4), f16(6e4), f16(-6e4)]) == 6e4
    assert (
        result(run_reference, "Einsum", [f16([512, 512]), f16([512, 512]), f16([1 / 32] * 3)], equation="i,i,j->j")[0]
        == 2**14
    )


def test_tile_repeats_all_of_eight_axes(run):
    agrees(run, "Tile", [floats(*[2] * 8), i64(*[2] * 8)])


LOUD, CHANNELS = f16(abs(floats(2, 4, 6, 6)) * 2000 + 30000), f16([1, 2, 3, 4])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("AveragePool", [LOUD], {"kernel_shape": [3, 3]}),
        ("LpPool", [LOUD / 8], {"kernel_shape": [2, 2]}),
        ("ReduceL2", [LOUD / 32], {}),
        ("ReduceLogSum", [LOUD], {}),
        ("Mean", [LOUD, LOUD], {}),
        ("LpNormalization", [LOUD], {}),
        ("LRN", [LOUD], {"size": 3}),
        ("MeanVarianceNormalization", [LOUD], {}),
        ("InstanceNormalization", [LOUD, CHANNELS, CHANNELS], {}),
        ("BatchNormalization", [LOUD, CHANNELS, CHANNELS, CHANNELS * -10000, CHANNELS * 10000], {}),
        ("Einsum", [LOUD[0, 0], CHANNELS / 100], {"equation": "ij,k->k"}),
        ("Gemm", [f16([[200, 100]]), f16([[200], [200]]), f16([-5e4])], {"beta": 2.0}),
    ],
)
def test_float16_gives_what_float32_does_where_the_result_fits(run, op_type, inputs, attributes):
    expected = result(run_reference, op_type, [x.astype(np.float32) for x in inputs], **attributes)
    np.testing.assert_allclose(result(run, op_type, inputs, **attributes), expected, rtol=2e-3, atol=2e-3)


@pytest.mark.device
def test_a_float16_matmul_is_scaled_before_it_is_rounded():
    a, b = np.full((64, 64), 100, f16), np.full((64, 64), 16, f16)
    assert (result(run_on_device, "Gemm", [a, b], alpha=0.25) == 25600).all()


def with_infinities(shape, *indices):
    x = floats(*shape)
    x.flat[list(indices)] = np.inf
    return x


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_sampling_at_whole_pixels_does_not_spread_infinity(run, mode, padding):
    x = with_infinities((1, 1, 3, 5), 1, 7, 14)
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, 5), np.linspace(-1, 1, 3)), -1)[None].astype(np.float32)
    y = result(run, "GridSample", [x, grid], mode=mode, padding_mode=padding, align_corners=1)
    np.testing.assert_array_equal(y, x)


def test_deform_conv_without_offsets_treats_infinity_as_conv_does(run):
    x, w = with_infinities((1, 1, 4, 4), 5), floats(1, 1, 2, 2)
    y = result(run, "DeformConv", [x, w, np.zeros((1, 8, 3, 3), np.float32)])
    np.testing.assert_allclose(y, result(run_reference, "Conv", [x, w]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_maximum_of_a_region_ignores_infinity_of_weight_zero(run, sign):
    x = -abs(floats(1, 1, 4, 4))
    x[0, 0, 1, 2] = sign * np.inf
    regions = np.float32([[0, 0, 2, 2], [-4, -4, 1.2, 1.2], [0.3, 0.3, 3, 3]])
    agrees(run, "RoiAlign", [x, regions, i64(0, 0, 0)], mode="max", output_height=2, output_width=2, sampling_ratio=1)


def test_an_infinite_edge_stays_infinite_under_an_antialiased_cubic_filter(run):
    inputs = [with_infinities((1, 1, 6, 7), 0), None, np.float32([1, 1, 0.5, 0.6])]
    agrees(run, "Resize", inputs, constants=[2], mode="cubic", antialias=1)
