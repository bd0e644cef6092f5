"""Finds, once at load, runs of nodes that exporters repeat in every layer and that a trace can take in one stride.

A shortcut saves time for each new set of shapes, and never changes the plan. Other spellings are traced in full.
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
from vkinfer.ops.reductions import LONGEST_ROW

_LAYER_NORM = ("ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div")
_LONGEST_RUN = 32


def with_shortcuts(graph: Graph) -> Graph:
    """Give a shortcut to the first step of each run that has one."""
    steps = list(graph.steps)
    fixed = {name: x for name, x in graph.constants.items() if x.data is not None and name not in graph.inputs}
    reads = Counter([*graph.outputs, *(name for step in steps for name in step.reads)])
    index = 0
    while index < len(steps):
        match = _MATCHERS.get(steps[index].op_type)
        shortcut = match(steps[index : index + _LONGEST_RUN], fixed) if match else None
        if shortcut is not None and _is_private(steps[index : index + shortcut.length], reads):
            steps[index] = replace(steps[index], shortcut=shortcut)
            index += shortcut.length
        else:
            index += 1
    return replace(graph, steps=steps)


def _is_private(run: Sequence[Node], reads: Mapping[str, int]) -> bool:
    """Tell whether every step but the last is read within the run, and only there. A schedule then has all or none."""
    inside = Counter(name for step in run for name in step.reads)
    return all(0 < inside[step.outputs[0]] == reads[step.outputs[0]] for step in run[:-1])


def _is_plain(step: Node) -> bool:
    """Rule out the model's own functions and unknown operators, which may bear any name."""
    return step.call is not call_function and not step.graphs and len(step.outputs) == 1


def _attributes(step: Node) -> Mapping[str, Any]:
    return step.call.keywords if isinstance(step.call, partial) else {}


def _axes(step: Node, fixed: Mapping[str, Value]) -> list[int] | None:
    """Return the axes that a step has as an attribute or, in later opsets, as its second input, if they are fixed."""
    if not any(step.inputs[1:]):
        axes = _attributes(step).get("axes")
        return list(axes) if isinstance(axes, (list, tuple)) else None
    given = fixed.get(step.inputs[1])
    return list(given.numpy()) if given is not None and (given.dtype, given.rank) == (INT64, 1) else None


def _layer_norm(steps: Sequence[Node], fixed: Mapping[str, Value]) -> Shortcut | None:
    """Match `d / sqrt(mean(d ** 2) + epsilon)` along the last axis, where `d` is `x - mean(x)`."""
    run = steps[: len(_LAYER_NORM)]
    if tuple(step.op_type for step in run) != _LAYER_NORM or not all(map(_is_plain, run)):
        return None
    x = run[0].inputs[0]
    mean, deviation, squares, variance, padded, root, _ = (step.outputs[0] for step in run)
    wiring = [run[1].inputs, run[2].inputs[:1], run[3].inputs[:1], run[4].inputs[:1], run[5].inputs, run[6].inputs]
    if wiring != [(x, mean), (deviation,), (squares,), (variance,), (padded,), (deviation, root)]:
        return None
    if any(_axes(step, fixed) != [-1] or _attributes(step).get("keepdims", 1) != 1 for step in (run[0], run[3])):
        return None
    exponent, epsilon = (_float(fixed.get(step.inputs[1])) for step in (run[2], run[4]))
    return Shortcut(partial(_normalize, epsilon), len(run)) if exponent == 2 and epsilon is not None else None


def _float(value: Value | None) -> float | None:
    return float(value.numpy()) if value is not None and (value.dtype, value.rank) == (FLOAT32, 0) else None


def _normalize(epsilon: float, x: Value) -> Value | None:
    """Give what `compiler.norms` would make of the steps."""
    if FUSING.get() and x.dtype == FLOAT32 and not x.is_constant and x.rank and 1 < x.shape[-1] <= LONGEST_ROW:
        return ops.normalize(x, -1, epsilon)
    return None


class _SizeOf(NamedTuple):
    axis: int


_Sizes = tuple[_SizeOf | int, ...]


def _new_shape(steps: Sequence[Node], fixed: Mapping[str, Value]) -> Shortcut | None:
    """Match a vector that is put together from one tensor's sizes and from numbers, as for a Reshape."""
    x = steps[0].inputs[:1]
    shapes: set[str] = set()
    scalars: dict[str, _SizeOf] = {}
    vectors: dict[str, _SizeOf] = {}
    for length, step in enumerate(steps, 1):
        if not (_is_plain(step) and step.inputs):
            break
        kind, source, output, attributes = step.op_type, step.inputs[0], step.outputs[0], _attributes(step)
        if kind == "Shape" and step.inputs == x and not attributes:
            shapes.add(output)
        elif kind == "Gather" and source in shapes and attributes.get("axis", 0) == 0:
            index = fixed.get(step.inputs[1])
            if index is None or (index.dtype, index.rank) != (INT64, 0):
                break
            scalars[output] = _SizeOf(int(index.numpy()))
        elif kind == "Unsqueeze" and source in scalars and _axes(step, fixed) == [0]:
            vectors[output] = scalars[source]
        elif kind == "Concat" and attributes.get("axis") == 0:
            sizes = _joined(step.inputs, vectors, fixed)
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
    return _filled_in(sizes, x.shape)


@lru_cache(maxsize=1024)
def _filled_in(sizes: _Sizes, shape: Shape) -> Value | None:
    """Return None for an axis that the tensor lacks, so that the step which asks for it reports that."""
    if any(isinstance(size, _SizeOf) and not -len(shape) <= size.axis < len(shape) for size in sizes):
        return None
    return shape_tensor([shape[size.axis] if isinstance(size, _SizeOf) else size for size in sizes], (len(sizes),))


_MATCHERS = {"ReduceMean": _layer_norm, "Shape": _new_shape}
