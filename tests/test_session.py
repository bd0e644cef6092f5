"""The public surface: `InferenceSession` and `backend`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import vkinfer
from tests.support.models import assert_same_outputs, make_model, single_node, value_info

X = np.float32([[1, -2, 3], [4, 5, -6]])


def two_outputs():
    nodes = [make_node("Add", ["x", "w"], ["sum"]), make_node("Neg", ["x"], ["negated"])]
    return make_model(nodes, {"x": X, "w": X[0]}, ["sum", "negated"], {"w": X[0]})


def test_a_bad_model_is_reported_where_there_is_no_device(tmp_path):
    (tmp_path / "good.onnx").write_bytes(two_outputs().SerializeToString())
    (tmp_path / "odd.onnx").write_bytes(single_node("Odd", [X])[0].SerializeToString())
    program = (
        "import sys, vkinfer\n"
        "assert not {'vulkan', 'onnx'} & sys.modules.keys()\n"
        "for path in sys.argv[1:]:\n"
        "    try: vkinfer.InferenceSession(path, device='no such device')\n"
        "    except vkinfer.Error as error: print(type(error).__name__)\n"
    )
    paths = [str(tmp_path / name) for name in ("absent.onnx", "odd.onnx", "good.onnx")]
    environment = os.environ | {"VK_DRIVER_FILES": str(tmp_path / "none.json")}
    result = subprocess.run([sys.executable, "-c", program, *paths], env=environment, capture_output=True, check=True)
    assert result.stdout.split() == [b"ModelError", b"UnsupportedError", b"NoDeviceError"]


@pytest.mark.parametrize(
    "start",
    [
        "from vkinfer import InferenceSession",
        "from vkinfer.cli.main import build_parser; build_parser()",
        "import benchmarks.runners.ours",
    ],
)
def test_slow_imports_wait_until_the_driver_is_starting(start):
    program = f"import sys; {start}; print(*{{'onnx', 'vkinfer.kernels', 'vkinfer.ops'}} & sys.modules.keys())"
    root = os.path.dirname(os.path.dirname(__file__))
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, check=True).stdout.split() == []
    )


def test_every_public_name_exists():
    assert all(getattr(vkinfer, name) for name in dir(vkinfer))
    assert not hasattr(vkinfer, "Session")


def test_an_unknown_precision_is_refused():
    with pytest.raises(vkinfer.InputError, match="'int8'"):
        vkinfer.InferenceSession(two_outputs(), precision="int8")


def test_a_session_describes_itself(device):
    session = vkinfer.InferenceSession(two_outputs())
    assert [(e.name, e.shape, e.type) for e in session.get_inputs()] == [("x", [None, None], "tensor(float)")]
    assert [e.name for e in session.get_outputs()] == ["sum", "negated"]
    assert session.device == device.info


def test_outputs_come_in_the_order_asked_for(device):
    session = vkinfer.InferenceSession(two_outputs())
    for _ in range(2):
        assert_same_outputs(session.run(None, {"x": X}), [X + X[0], -X])
        assert_same_outputs(session.run(["negated", "sum", "negated"], {"x": X}), [-X, X + X[0], -X])
        assert_same_outputs(session.run(["sum"], {"x": X, "w": X[1]}), [X + X[1]])


def test_feeds_may_have_any_layout(device):
    session = vkinfer.InferenceSession(two_outputs())
    for x in (np.asfortranarray(X), X[::-1, ::-1], np.broadcast_to(X[0], (2, 3)), X.astype(">f4"), X.tolist(), X[:0]):
        assert_same_outputs(session.run(["negated"], {"x": x}), [-np.array(x, np.float32)])


def test_changing_a_result_changes_nothing_else(device):
    session = vkinfer.InferenceSession(make_model([], {"x": X}, ["x", "w"], {"w": X}))
    feed = X.copy()
    for result in session.run(None, {"x": feed}):
        result[...] = 0
    assert_same_outputs(session.run(None, {"x": feed}), [X, X])


def test_sequences_optionals_and_strings_may_change_between_runs(device):
    optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    inputs = [value_info("s", [X]), helper.make_value_info("o", optional), value_info("t", np.array(["a"], object))]
    nodes = [make_node("Identity", [name], [name * 2]) for name in "so"] + [
        make_node("StringConcat", ["t", "t"], ["tt"])
    ]
    session = vkinfer.InferenceSession(make_model(nodes, inputs, ["ss", "oo", "tt"]))
    for sequence, element, text in (([X, X.T], None, "a"), ([X], X.T, "b"), ([], None, "é")):
        results = session.run(None, {"s": sequence, "o": element, "t": np.array([text])})
        assert_same_outputs(results, [sequence, element, np.array([text * 2], object)])


def test_threads_share_a_session(device):
    session = vkinfer.InferenceSession(two_outputs())
    feeds = [np.full((1 + index % 3, 3), index, np.float32) for index in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: session.run(["negated"], {"x": x})[0], feeds))
    assert_same_outputs(results, [-x for x in feeds])


def test_a_closed_session_refuses_to_run(device):
    with vkinfer.InferenceSession(two_outputs()) as session:
        session.run(None, {"x": X})
    session.close()
    with pytest.raises(vkinfer.Error, match="closed"):
        session.run(None, {"x": X})


def test_the_backend_says_what_it_can_run():
    assert [vkinfer.backend.supports_device(name) for name in ("CPU", "VULKAN:1", "CUDA")] == [True, True, False]
    assert vkinfer.backend.is_compatible(two_outputs())
    assert not vkinfer.backend.is_compatible(single_node("Odd", [X])[0])
    with pytest.raises(vkinfer.InputError, match="CUDA"):
        vkinfer.backend.prepare(two_outputs(), "CUDA")


def test_the_backend_runs_models_and_nodes(device):
    for inputs in (X, [X], {"x": X}):
        outputs = vkinfer.backend.run_model(two_outputs(), inputs)
        assert_same_outputs([outputs[0], outputs["negated"]], [X + X[0], -X])
    clip = make_node("Clip", ["x", "", "high"], ["y"])
    assert_same_outputs(vkinfer.backend.run_node(clip, [X, np.float32(2)]), [np.minimum(X, 2)])
    old = make_node("Clip", ["x"], ["y"], min=0.0)
    assert_same_outputs(vkinfer.backend.run_node(old, [X], opset_version=9), [np.maximum(X, 0)])


def test_the_backend_runs_onnxs_simple_models(device):
    from onnx.backend.test.loader import load_model_tests
    from onnx.backend.test.runner import Runner

    from tests.onnx.node_cases import read_case

    cases = [case for case in load_model_tests(kind="simple") if "gradient" not in case.name]
    assert cases
    for case in cases:
        model, data_sets = read_case(case)
        for inputs, expected in data_sets:
            Runner.assert_similar_outputs(expected, vkinfer.backend.run_model(model, inputs), case.rtol, case.atol)
