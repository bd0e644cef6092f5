"""Gathers, scatters, selections and running sums, against onnxruntime or NumPy."""

import numpy as np
import pytest

from tests.support.cases import case, i64
from tests.support.models import assert_matches_onnxruntime, assert_same_outputs, single_node
from vkinfer.core.errors import Error
from vkinfer.onnx.reference import run_reference


def numbers(shape, dtype=np.float32, low=-9, high=9):
    return np.random.default_rng(0).integers(low, high, shape).astype(dtype)


def indices(shape, size):
    return numbers(shape, np.int64, -size, size)


AGREED = [
    case("GatherElements", numbers((4, 5, 6)), indices((3, 9, 2), 5), axis=1),
    case("GatherElements", numbers((4, 5), bool, 0, 2), indices((4, 3), 5).astype(np.int32), axis=-1),
    case("GatherElements", numbers((4, 5)), indices((0, 5), 4)),
    case("GatherND", numbers((2, 3, 4, 5), np.int64), indices((2, 7, 2), 3), batch_dims=1),
    case("GatherND", numbers((3, 4), np.float16), i64([2, -1])),
    case("GatherND", numbers((3, 4)), indices((0, 1), 3)),
    case("Scatter", numbers((4, 5)), indices((2, 3), 4), numbers((2, 3)) + 20, opset=9),
    case("ScatterElements", numbers((3, 5), np.uint8), indices((3, 40), 5), numbers((3, 40), np.uint8), axis=1),
    *(
        case("ScatterElements", numbers((3, 5), t), indices((2, 9), 5), numbers((2, 9), t, 1, 4), axis=1, reduction=r)
        for r, t in [("add", np.int8), ("mul", np.int64), ("max", np.float32), ("min", np.int32), ("add", bool)]
    ),
    case("ScatterND", numbers((4, 3, 5)), indices((6, 7, 2), 3), numbers((6, 7, 5)), reduction="add"),
    case("ScatterND", numbers((4, 3), np.int64), i64([1, -1]), i64(2**40)),
    case("ScatterND", numbers((4, 3)), indices((0, 1), 3), numbers((0, 3))),
    case("OneHot", indices((3, 4), 8), i64(5), np.float32([-1, 2]), axis=1),
    case("OneHot", i64([2**32 + 1, 1]), i64([3]), i64([0, 1])),
    case("ReverseSequence", numbers((3, 5, 2), np.int16), i64([5, 0, 3]), batch_axis=0, time_axis=1),
    case("TopK", numbers((5, 30, 2)), k=7, axis=1, outputs=2, opset=9),
    case("TopK", numbers((2, 40), np.int64) << 31, i64([40]), largest=0, outputs=2),
    case("TopK", numbers((2, 4)), i64([0]), outputs=2),
    case("TopK", np.float32([0.0, -0.0, -np.inf, 0.0, np.inf, -1e-30]), i64([6]), outputs=2),
    case("NonZero", numbers((3, 4, 5), low=-1, high=2)),
    case("NonZero", np.zeros((2, 3), np.int64)),
    case("NonZero", np.zeros((2, 0), bool)),
    case("Compress", numbers((3, 4)), np.array([False, True, True]), axis=-1),
    case("Compress", numbers((3, 4)), np.zeros(3, bool), axis=0),
    case("Unique", numbers((7, 9), np.int64), sorted=0, outputs=4),
    case("Unique", numbers((40, 5), np.int8, 0, 2), axis=0, outputs=4),
    case("Unique", numbers((2, 30, 3), low=-1, high=1), axis=1, sorted=0, outputs=4),
    case("Unique", np.float32([3]), outputs=4),
    case("Unique", np.array(["b", "a", "b"], object), outputs=4),
    case("CumSum", numbers((3, 70, 2), np.int64) << 33, i64(1), exclusive=1, reverse=1),
    case("CumSum", numbers((3, 0)), i64(1), exclusive=1),
    case("Col2Im", numbers((2, 12, 20)), i64([7, 6]), i64([2, 3]), strides=[2, 1], dilations=[1, 2], pads=[1, 2, 0, 1]),
    case("MaxUnpool", numbers((1, 2, 2)), i64([[[0, 3], [5, 6]]]), kernel_shape=[2], strides=[2]),
]


@pytest.mark.parametrize(("model", "feeds"), AGREED)
def test_agrees_with_onnxruntime(model, feeds, run):
    assert_matches_onnxruntime(model, feeds, run=run)


def test_mean_of_scattered_integers_rounds_down_and_does_not_overflow(run):
    big = 2**62 + 1
    inputs = [i64([big, -1, 7]), i64([0, 0, 1]), i64([big, big + 3, -2])]
    model, feeds = single_node("ScatterElements", inputs, reduction="mean", opset=29)
    assert_same_outputs(run(model, feeds), [i64([big + 1, -2, 7])])


def test_top_k_ranks_nan_highest(run):
    model, feeds = single_node("TopK", [np.float32([1, -np.nan, np.inf, np.nan]), i64([3])], outputs=2)
    assert run(model, feeds)[1].tolist() == [1, 3, 2]


def test_running_sum_of_float16_is_kept_in_float32(run):
    model, feeds = single_node("CumSum", [np.ones(4096, np.float16), i64(0)])
    assert_same_outputs(run(model, feeds), [np.arange(1, 4097).astype(np.float16)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("GatherElements", [numbers((2, 3)), i64([[2, 0]])], {}, "index 2 is out of range"),
        ("GatherElements", [numbers((2, 3)), indices((1, 4), 2)], {}, "do not fit data"),
        ("GatherND", [numbers((2,)), i64([[0, 0]])], {}, "cannot address"),
        ("ScatterND", [numbers((2, 3)), i64([[0]]), numbers((1, 2))], {}, r"call for \[1, 3\]"),
        ("ScatterND", [numbers((2,)), i64([[0]]), numbers((1,))], {"reduction": "sum"}, 'reduction "sum"'),
        ("TopK", [numbers((3,)), i64([4])], {"outputs": 2}, "axis's size 3"),
        ("OneHot", [i64([0]), i64(0), numbers((2,))], {}, "depth must be"),
        ("CumSum", [numbers((3,)), i64(1)], {}, "axis 1 is out of range"),
        ("Col2Im", [numbers((1, 4, 5)), i64([3, 3]), i64([2, 2])], {}, "as the blocks require"),
    ],
)
def test_bad_input_is_named(op_type, inputs, attributes, message):
    with pytest.raises(Error, match=message):
        run_reference(*single_node(op_type, inputs, **attributes))
