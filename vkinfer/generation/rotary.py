"""Long-rope models, such as Phi-3, have short and long rotary tables, and rotate all tokens by one or the other.

Once the sequence outgrows the short tables, the keys in the cache no longer match the new queries.
"""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from vkinfer.onnx.ir.graph import Graph

_ANGLES = {"GroupQueryAttention": slice(7, 10), "RotaryEmbedding": slice(1, 4), "Cos": slice(1)}
"""The inputs that decide how far a token is rotated: tables, positions or the angles themselves."""


def table_switches(graph: Graph) -> set[int]:
    """Return the lengths past which a graph rotates by other tables.

    onnxruntime-genai's builder asks whether the length is greater than such a number, or the last position at least it.
    """
    needed = {name for step in graph.steps if step.op_type in _ANGLES for name in step.inputs[_ANGLES[step.op_type]]}
    lengths = set()
    for step in reversed(graph.steps):
        if step.op_type == "Shape" or needed.isdisjoint(step.outputs):
            continue
        needed.update(step.reads)
        if step.op_type in ("Greater", "GreaterOrEqual"):
            limit = graph.constants.get(step.inputs[1])
            if limit is not None and limit.size == 1 and limit.dtype.kind == "i":
                lengths.add(int(limit.numpy().item()))
    return lengths


def with_chosen_tables(model: ModelProto, offset: int | None) -> ModelProto:
    """Make the graph choose between tables that are joined, with the long one starting at row `offset`.

    An export for WebGPU or TensorRT-RTX leaves that choice to the provider's GroupQueryAttention.
    """
    if offset is None:
        return model
    graph, added = model.graph, {}

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}({', '.join(inputs)})"
        added[name] = helper.make_node(op_type, inputs, [name], name, **attributes)
        return name

    def number(value: int) -> str:
        name = f"long-rope {value}"
        added[name] = helper.make_node(
            "Constant", [], [name], value=numpy_helper.from_array(np.array([value], np.int64))
        )
        return name

    for node in graph.node:
        # Positions that the graph computes already point into the right table.
        if node.op_type == "GroupQueryAttention" and any(node.input[7:9]) and not any(node.input[9:10]):
            is_long = add("Greater", add("Cast", node.input[6], to=TensorProto.INT64), number(offset))
            start = add("Mul", add("Cast", is_long, to=TensorProto.INT64), number(offset))
            node.input[7:9] = [add("Slice", table, start, number(np.iinfo(np.int32).max)) for table in node.input[7:9]]
    graph.node.extend(added.values())  # Loading sorts the nodes.
    return model
