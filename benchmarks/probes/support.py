"""What the probes share. Libraries under test are imported late, since a first result includes that time."""

from typing import Any

from benchmarks.cases import Array


def require_right(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise ValueError(f"wrong output: error {error:.1e} is above {tolerance:.0e}")


def one_node_model(op_type: str, x: Array, *weights: Array) -> bytes:
    """A model from "x" to an output of the same shape and type."""
    from onnx import helper, numpy_helper

    names = [f"w{index}" for index in range(len(weights))]
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    source, result = (helper.make_tensor_value_info(name, element, x.shape) for name in "xy")
    initializers = list(map(numpy_helper.from_array, weights, names))
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], ["y"])], op_type, [source], [result], initializers
    )
    model: Any = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    return bytes(model.SerializeToString())
