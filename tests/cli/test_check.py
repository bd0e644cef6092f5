"""`vkinfer check`."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from tests.support.models import make_graph, make_model, single_node
from vkinfer.cli.main import main

X = np.ones((5, 7), np.float32)


@pytest.fixture
def check(tmp_path, capsys):
    def run(model, *arguments):
        (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        status = main(["check", str(tmp_path / "model.onnx"), *map(str, arguments)])
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_unsupported_operators_are_named_without_a_device(check):
    status, text = check(single_node("Odd", [X])[0])
    assert (status, "does not support: Odd" in text) == (1, True)


def test_host_nodes_are_told_from_device_nodes(check, device):
    branch = make_graph([make_node("Reshape", ["r", "shape"], ["z"])], outputs=["z"])
    nodes = [
        make_node("Relu", ["x"], ["r"]),
        make_node("Shape", ["r"], ["sizes"]),
        make_node("Abs", ["sizes"], ["shape"], name="sizes/abs"),
        make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch),
        make_node("StringConcat", ["t", "t"], ["u"]),
    ]
    model = make_model(nodes, {"x": X, "c": np.array(True), "t": np.array(["a"], object)}, ["y", "u"])
    status, text = check(model)
    assert status == 0
    for expected in (
        "3 nodes on the device",
        "1 Shape, 1 Abs",
        "1 If",
        "1 StringConcat",
        f"runs on {device.info.name}",
    ):
        assert expected in text
    assert 'Abs "sizes/abs"' in check(model, "--nodes")[1]


def test_a_model_that_zeros_do_not_suit_is_tried_on_given_inputs(check, device, tmp_path):
    model = single_node("Reshape", [X, np.int64([35])], constants=[1])[0]
    status, text = check(model)
    assert (status, "Not tried" in text, "It runs" in text) == (0, True, False)
    np.save(tmp_path / "x.npy", X)
    assert "It runs" in check(model, tmp_path / "x.npy")[1]


def test_a_model_that_cannot_run_at_its_own_sizes_fails(check, device):
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 3])]
    status, text = check(make_model([make_node("MatMul", ["x", "x"], ["y"])], inputs))
    assert (status, 'MatMul "y"' in text) == (1, True)
