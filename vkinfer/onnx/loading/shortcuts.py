"""Finds, at load, groups of consecutive nodes that exporters repeat in every layer and that can be traced as one.

Such a shortcut saves tracing time for each new set of shapes, and never changes the plan. Groups that an exporter has
written in another way are traced node by node.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, INT64
from vkinfer.core.graph import Value, shape_tensor
from vkinfer.core.shapes import Shape
from vkinfer.core.tracing import FUSING
from vkinfer.onnx.interpreting.functions import call_function
from vkinfer.onnx.ir.graph import Graph, Node, Shortcut
from vkinfer.ops.reductions import MAX_ROW_LENGTH

_LAYER_NORM = ("ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div")
_MAX_GROUP_NODES = 32


def with_shortcuts(graph: Graph) -> Graph:
    """Return the graph with a shortcut attached to the first node of each group that matches a pattern."""
    nodes = list(graph.nodes)
    fixed = {name: x for name, x in graph.constants.items() if x.data is not None and name not in graph.inputs}
    reads = Counter([*graph.outputs, *(name for node in nodes for name in node.reads)])
    index = 0
    while index < len(nodes):
        match = _MATCHERS.get(nodes[index].op_type)
        shortcut = match(nodes[index : index + _MAX_GROUP_NODES], fixed) if match else None
        if shortcut is not None and _is_self_contained(nodes[index : index + shortcut.length], reads):
            nodes[index] = replace(nodes[index], shortcut=shortcut)
            index += shortcut.length
        else:
            index += 1
    return replace(graph, nodes=nodes)


def _is_self_contained(group: Sequence[Node], reads: Mapping[str, int]) -> bool:
    """Tell whether the outputs of all nodes but the last are read within the group, and nowhere else.

    A schedule then contains either the whole group or none of it.
    """
    inside = Counter(name for node in group for name in node.reads)
    return all(0 < inside[node.outputs[0]] == reads[node.outputs[0]] for node in group[:-1])


def _is_plain(node: Node) -> bool:
    """Tell whether a node is bound to a lowering and has one output. A model's own function may have any `op_type`."""
    return node.call is not call_function and not node.graphs and len(node.outputs) == 1


def _attributes(node: Node) -> Mapping[str, Any]:
    return node.call.keywords if isinstance(node.call, partial) else {}


def _axes(node: Node, fixed: Mapping[str, Value]) -> list[int] | None:
    """Return a node's axes, from its attribute or, in later opsets, its second input. None if they are not constant."""
    if not any(node.inputs[1:]):
        axes = _attributes(node).get("axes")
        return list(axes) if isinstance(axes, (list, tuple)) else None
    given = fixed.get(node.inputs[1])
    return list(given.numpy()) if given is not None and (given.dtype, given.rank) == (INT64, 1) else None


def _layer_norm(nodes: Sequence[Node], fixed: Mapping[str, Value]) -> Shortcut | None:
    """Match `d / sqrt(mean(d ** 2) + epsilon)` along the last axis, where `d` is `x - mean(x)`."""
    group = nodes[: len(_LAYER_NORM)]
    if tuple(node.op_type for node in group) != _LAYER_NORM or not all(map(_is_plain, group)):
        return None
    x = group[0].inputs[0]
    mean, deviation, squares, variance, padded, root, _ = (node.outputs[0] for node in group)
    wiring = [
        group[1].inputs,
        group[2].inputs[:1],
        group[3].inputs[:1],
        group[4].inputs[:1],
        group[5].inputs,
        group[6].inputs,
    ]
    if wiring != [(x, mean), (deviation,), (squares,), (variance,), (padded,), (deviation, root)]:
        return None
    if any(_axes(node, fixed) != [-1] or _attributes(node).get("keepdims", 1) != 1 for node in (group[0], group[3])):
        return None
    exponent, epsilon = (_float(fixed.get(node.inputs[1])) for node in (group[2], group[4]))
    return Shortcut(partial(_normalize, epsilon), len(group)) if exponent == 2 and epsilon is not None else None


def _float(value: Value | None) -> float | None:
    return float(value.numpy()) if value is not None and (value.dtype, value.rank) == (FLOAT32, 0) else None


def _normalize(epsilon: float, x: Value) -> Value | None:
    """Return the primitive that the compiler's norm rewrite would make of the nodes, or None if it would make none."""
    if FUSING.get() and x.dtype == FLOAT32 and not x.is_constant and x.rank and 1 < x.shape[-1] <= MAX_ROW_LENGTH:
        return ops.normalize(x, -1, epsilon)
    return None


class _SizeOf(NamedTuple):
    axis: int


_Sizes = tuple[_SizeOf | int, ...]


def _new_shape(nodes: Sequence[Node], fixed: Mapping[str, Value]) -> Shortcut | None:
    """Match a Concat of constants and sizes of one tensor, which is how exporters build the shape for a Reshape."""
    x = nodes[0].inputs[:1]
    shapes: set[str] = set()
    scalars: dict[str, _SizeOf] = {}
    vectors: dict[str, _SizeOf] = {}
    for length, node in enumerate(nodes, 1):
        if not (_is_plain(node) and node.inputs):
            break
        kind, source, output, attributes = node.op_type, node.inputs[0], node.outputs[0], _attributes(node)
        if kind == "Shape" and node.inputs == x and not attributes:
            shapes.add(output)
        elif kind == "Gather" and source in shapes and attributes.get("axis", 0) == 0:
            index = fixed.get(node.inputs[1])
            if index is None or (index.dtype, index.rank) != (INT64, 0):
                break
            scalars[output] = _SizeOf(int(index.numpy()))
        elif kind == "Unsqueeze" and source in scalars and _axes(node, fixed) == [0]:
            vectors[output] = scalars[source]
        elif kind == "Concat" and attributes.get("axis") == 0:
            sizes = _joined(node.inputs, vectors, fixed)
            return None if sizes is None else Shortcut(partial(_sizes_of, sizes), length)
        else:
            break
    return None


def _joined(names: Sequence[str], vectors: Mapping[str, _SizeOf], fixed: Mapping[str, Value]) -> _Sizes | None:
    sizes: list[_SizeOf | int] = []
    for name in names:
        if name in vectors:
            sizes.append(vectors[name])
        elif name in fixed and (fixed[name].dtype, fixed[name].shape) == (INT64, (1,)):
            sizes.append(fixed[name].numpy().item())
        else:
            return None
    return tuple(sizes)


def _sizes_of(sizes: _Sizes, x: Value) -> Value | None:
    return _shape_vector(sizes, x.shape)


@lru_cache(maxsize=1024)
def _shape_vector(sizes: _Sizes, shape: Shape) -> Value | None:
    """Return the shape vector, or None if an axis is out of range, so that the Gather is traced and reports it."""
    if any(isinstance(size, _SizeOf) and not -len(shape) <= size.axis < len(shape) for size in sizes):
        return None
    return shape_tensor([shape[size.axis] if isinstance(size, _SizeOf) else size for size in sizes], (len(sizes),))


_MATCHERS = {"ReduceMean": _layer_norm, "Shape": _new_shape}
