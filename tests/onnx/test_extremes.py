"""Operands at the edge of a dtype's range, or of the ranks that a kernel takes."""

import numpy as np
import pytest
from onnx import TensorProto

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
