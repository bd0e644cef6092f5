"""What a run accepts as feeds and output names."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.models import make_model
from vkinfer import InputError
from vkinfer.onnx.interpreting import feeds as feeds_module
from vkinfer.onnx.interpreting.feeds import FeedBinder
from vkinfer.onnx.loading.loader import load

X, N = np.ones((2, 3), np.float32), np.array(7, np.uint8)


@pytest.fixture
def binder():
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3]),
        helper.make_tensor_value_info("n", TensorProto.UINT8, []),
    ]
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Identity", ["n"], ["m"])]
    binder = FeedBinder(load(make_model(nodes, inputs, ["y", "m"])))
    binder.bind(None, {"x": X, "n": N})  # What has passed once must not let anything else through.
    return binder


@pytest.mark.parametrize(
    ("outputs", "feeds", "message"),
    [
        (None, {"x": X}, 'no feed for "n"; the model takes "x", "n"'),
        (None, {"x": X, "n": N, "z": X}, 'no input "z"; it takes "x", "n"'),
        (None, {"x": X.astype(np.float64), "n": N}, "dtype float64, but the model expects float32"),
        (None, {"x": X[0], "n": N}, r"expects rank 2: \[batch, 3\]"),
        (None, {"x": X.T, "n": N}, r"shape \[3, 2\], but the model expects 3 on axis 1"),
        (None, {"x": None, "n": N}, r"is None, but the model expects tensor\(float\)"),
        (None, {"x": [[1, 2, 3], [4]], "n": N}, "cannot be made an array"),
        (None, {"x": [["a", "b", "c"]], "n": N}, "do not fit the dtype float32"),
        (None, {"x": X, "n": 256}, "do not fit the dtype uint8"),
        (None, {"x": X, "n": -1}, "do not fit the dtype uint8"),
        (None, {"x": X, "n": 1.5}, "do not fit the dtype uint8"),
        (None, [X, N], "must map input names"),
        (["y", "q"], {"x": X, "n": N}, 'no output "q"; its outputs are "y", "m"'),
        ("y", {"x": X, "n": N}, "must be a list"),
    ],
)
def test_a_wrong_argument_says_what_was_expected(binder, outputs, feeds, message):
    with pytest.raises(InputError, match=message):
        binder.bind(outputs, feeds)


@pytest.mark.parametrize("feeds", [{"x": [[1, 1, 1]] * 2, "n": 7}, {"n": np.uint8(7), "x": X.astype(">f4")}])
def test_lists_scalars_and_big_endian_arrays_are_converted_every_time(binder, feeds):
    for _ in range(2):
        arrays, call = binder.bind(None, feeds)
        assert [(type(a), a.dtype, a.tolist()) for a in arrays] == [(np.ndarray, a.dtype, a.tolist()) for a in (X, N)]
        assert call == binder.bind([], {"x": X, "n": N})[1]


def test_a_signature_is_checked_once_for_all_open_sizes_and_few_are_kept(binder, monkeypatch):
    for count in reversed(range(1, 1000)):
        binder.bind(["m"] * count, {"n": N, "x": X})
    assert len(binder._accepted) <= feeds_module._SIGNATURES_KEPT
    monkeypatch.setattr(binder, "_check", None)
    fresh = np.zeros((999, 3), np.float32)
    arrays, call = binder.bind(["m"], {"n": N, "x": fresh})
    assert (arrays[0] is fresh, call.outputs) == (True, ("m",))
