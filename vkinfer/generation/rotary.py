"""Support for LongRoPE models, such as Phi-3, which have short and long rotary tables.

Such a model rotates all tokens of a sequence by the same table. Once the sequence outgrows the short table, the keys in
the KV cache no longer match the new queries, and the cache must be rebuilt.
"""

from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from vkinfer.onnx.ir.graph import Graph

_ANGLES = {"GroupQueryAttention": slice(7, 10), "RotaryEmbedding": slice(1, 4), "Cos": slice(1)}
"""The inputs that decide how far a token is rotated: tables, positions or the angles themselves."""


def table_switches(graph: Graph) -> set[int]:
    """Return the sequence lengths past which a graph uses other rotary tables.

    They are the integer constants in the comparisons that the rotation depends on. onnxruntime-genai's builder tests
    either `length > constant` or `last position >= constant`.
    """
    needed = {name for node in graph.nodes if node.op_type in _ANGLES for name in node.inputs[_ANGLES[node.op_type]]}
    lengths = set()
    for node in reversed(graph.nodes):
        if node.op_type == "Shape" or needed.isdisjoint(node.outputs):
            continue
        needed.update(node.reads)
        if node.op_type in ("Greater", "GreaterOrEqual"):
            limit = graph.constants.get(node.inputs[1])
            if limit is not None and limit.size == 1 and limit.dtype.kind == "i":
                lengths.add(int(limit.numpy().item()))
    return lengths


def with_chosen_tables(model: ModelProto, offset: int | None) -> ModelProto:
    """Add nodes that select the short or the long part of a joined rotary table, whose long part starts at `offset`.

    An export for WebGPU or TensorRT-RTX leaves that choice to the execution provider's GroupQueryAttention.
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
