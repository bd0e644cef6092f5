"""Writes a network as an ONNX model, in float32 and with a batch of any size."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from vkinfer.core.dtypes import FLOAT32, Array
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.version import __version__
from vkinfer.nn import layers
from vkinfer.nn.network import Network

OPSET, IR_VERSION = 17, 8
"""Opset 17 is the oldest that has LayerNormalization. Using it lets old runtimes read the file too."""

_Node = tuple[str, list[str], dict[str, Any]]
"""An operator, its inputs and its attributes. The input "x" is the previous node's output; the rest are variables."""


def _nodes(layer: layers.Layer) -> list[_Node]:
    match layer:
        case layers.Dense():
            return [("MatMul", ["x", "weight"], {}), *([("Add", ["x", "bias"], {})] if layer.bias else [])]
        case layers.Conv2d():
            return [
                ("Conv", ["x", "weight", *["bias"] * layer.bias], {**_window_attributes(layer), "group": layer.groups})
            ]
        case layers.MaxPool2d():
            return [("MaxPool", ["x"], _window_attributes(layer))]
        case layers.BatchNorm():
            inputs = ["x", "weight", "bias", "running_mean", "running_var"]
            return [("BatchNormalization", inputs, {"epsilon": layer.epsilon})]
        case layers.LayerNorm():
            return [("LayerNormalization", ["x", "weight", "bias"], {"epsilon": layer.epsilon})]
        case layers.Embedding():
            return [("Gather", ["weight", "x"], {})]
        case layers.Flatten():
            return [("Flatten", ["x"], {})]
        case layers.ReLU():
            return [("Relu", ["x"], {})]
        case layers.Dropout():
            return []
    raise UnsupportedError(f"{type(layer).__name__} has no form in ONNX")


def _window_attributes(layer: layers.Conv2d | layers.MaxPool2d) -> dict[str, Any]:
    window = layers.window_of(layer)
    pads = window.before + window.after
    return {"kernel_shape": window.size, "strides": window.strides, "dilations": window.dilations, "pads": pads}


def to_onnx(network: Network, weights: Mapping[str, Array]) -> bytes:
    """Return the bytes of a model from "input" to "output"."""
    arrays = {name: array.astype(FLOAT32) for name, array in weights.items()}
    if sum(array.nbytes for array in arrays.values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedError("the weights are past the limit of 2 GB for an ONNX file")
    nodes, latest = [], "input"
    for name, layer in layers.named_layers(network.layers):
        if isinstance(layer, layers.Dense):
            arrays[f"{name}.weight"] = arrays[f"{name}.weight"].T
        for operator, roles, attributes in _nodes(layer):
            inputs = [latest if role == "x" else f"{name}.{role}" for role in roles]
            latest = f"{name}/{operator}"
            nodes.append(helper.make_node(operator, inputs, [latest], latest, **attributes))
    nodes[-1].output[0] = "output"
    kind = TensorProto.FLOAT if network.input.num_values is None else TensorProto.INT64
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("input", kind, ["batch", *network.input.shape])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", *network.output_shape])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    versions = {"ir_version": IR_VERSION, "opset_imports": [helper.make_opsetid("", OPSET)]}
    return bytes(
        helper.make_model(graph, producer_name="vkinfer", producer_version=__version__, **versions).SerializeToString()
    )
