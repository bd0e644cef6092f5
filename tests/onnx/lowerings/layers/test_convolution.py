"""Convolution and pooling."""

import numpy as np
import pytest

from tests.support.operators import agrees, floats, integers, refuses, result


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 4, 9), (6, 2, 3), {"group": 2, "dilations": [2], "pads": [3, 0]}),
        ((1, 3, 7, 6), (3, 1, 3, 2), {"group": 3, "strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        ((1, 3, 8, 8), (5, 3, 1, 1), {"strides": [3, 3], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"auto_pad": "VALID", "strides": [1, 2, 2]}),
        ((0, 2, 5, 5), (3, 2, 3, 3), {}),
    ],
)
def test_conv(run, x, w, attributes):
    agrees(run, "Conv", [floats(*x), floats(*w), floats(w[0])], **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]},
        {"strides": [2, 2], "dilations": [2, 3], "group": 2},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"strides": [2, 2], "output_shape": [8, 9]},
        {"strides": [2, 2], "output_shape": [8, 9], "auto_pad": "SAME_UPPER"},
        {"strides": [4, 4]},
    ],
)
def test_conv_transpose(run, attributes):
    bias = floats(3 * attributes.get("group", 1))
    agrees(run, "ConvTranspose", [floats(2, 4, 4, 5), floats(4, 3, 3, 2), bias], **attributes)


@pytest.mark.parametrize("spoilt", [0, 1], ids=["input", "weights"])
@pytest.mark.parametrize(
    ("size", "attributes"),
    [
        ((3,), {"strides": [2]}),
        ((5,), {"strides": [4], "dilations": [6], "group": 2}),
        ((3, 2), {"strides": [2, 3], "pads": [1, 0, 1, 0], "output_padding": [1, 1]}),
        ((2, 4), {"strides": [1, 3], "dilations": [3, 2]}),
    ],
)
def test_conv_transpose_confines_an_infinity_to_the_outputs_that_it_reaches(run, size, attributes, spoilt):
    operands = [floats(2, 4, *[4] * len(size)), floats(4, 3, *size)]
    operands[spoilt].flat[[1, -1]] = np.inf, np.nan
    agrees(run, "ConvTranspose", operands, **attributes)


WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 2, 1]},
    {"kernel_shape": [3, 3], "strides": [2, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "strides": [3, 4], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [2, 2], "dilations": [2, 3], "pads": [1, 1, 0, 1]},
    {"kernel_shape": [6, 7]},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    ("op_type", "attributes"), [("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {"p": 3})]
)
def test_summing_pools(run, op_type, attributes, window):
    agrees(run, op_type, [floats(2, 3, 6, 7)], **window, **attributes)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_indices_take_the_first_of_ties_and_never_padding(run, window, storage_order):
    x = integers(-1, 1, 2, 3, 6, 7, dtype=np.float32)
    agrees(run, "MaxPool", [x], outputs=2, storage_order=storage_order, **window)


def test_max_pool_of_negative_bytes(run):
    agrees(run, "MaxPool", [integers(-128, 0, 1, 2, 5, dtype=np.int8)], kernel_shape=[3], pads=[1, 1])


def test_float16_average_does_not_overflow_in_its_sum(run):
    x = np.full((1, 1, 4, 4), 60000, np.float16)
    np.testing.assert_array_equal(result(run, "AveragePool", [x], kernel_shape=[3, 3], pads=[1] * 4), x)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools_of_volumes(run, op_type):
    agrees(run, op_type, [floats(2, 3, 2, 4, 3)], opset=18)


def test_bad_operands_are_named():
    x, w = floats(1, 4, 5, 5), floats(2, 4, 3, 3)
    refuses("input has 4 channels, weights expect 3", "Conv", [x, floats(2, 3, 3, 3)])
    refuses("bias has shape [3], but there are 2 channels", "Conv", [x, w, floats(3)])
    refuses("must not be negative", "Conv", [x, w], pads=[-1, 0, 0, 0])
    refuses("auto_pad is 'SAME'", "Conv", [x, w], auto_pad="SAME")
    refuses("must be positive", "MaxPool", [x], kernel_shape=[2, 2], strides=[0, 1])
    refuses("the kernel has 1", "AveragePool", [x], kernel_shape=[2])
    refuses("does not fit", "MaxPool", [x], kernel_shape=[9, 9])
