"""A model as a function from a flat list of tensors to another, which is what the runtime traces."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias

from vkinfer.core.dtypes import Array, DType
from vkinfer.core.graph import Value
from vkinfer.onnx.interpreting.interpreter import interpret, tensors_in
from vkinfer.onnx.ir.graph import Graph
from vkinfer.onnx.ir.registry import Item, TensorSequence


class SequenceStructure(NamedTuple):
    """The next `length` tensors form a sequence."""

    dtype: DType
    length: int


Structure: TypeAlias = Literal["tensor"] | SequenceStructure | None
"""How an input or output is made of tensors. None is an empty optional."""


class Call(NamedTuple):
    """All that tells one run from another, beside its tensors."""

    inputs: tuple[tuple[str, Structure], ...]
    outputs: tuple[str, ...]


def trace(graph: Graph, inputs: Sequence[Value], call: Call) -> tuple[list[Value], tuple[Structure, ...] | None]:
    """Return the outputs' tensors and their layouts, or no layouts if every output is one tensor."""
    remaining = iter(inputs)
    given = {name: _assemble(layout, remaining) for name, layout in call.inputs}
    results = interpret(graph, given, call.outputs)
    plain = all(isinstance(item, Value) for item in results)
    return list(tensors_in(results)), None if plain else tuple(map(_layout, results))


def _assemble(layout: Structure, tensors: Iterator[Value]) -> Item:
    if isinstance(layout, SequenceStructure):
        return TensorSequence(layout.dtype, tuple(islice(tensors, layout.length)))
    return None if layout is None else next(tensors)


def _layout(item: Item) -> Structure:
    if isinstance(item, TensorSequence):
        return SequenceStructure(item.dtype, len(item.tensors))
    return None if item is None else "tensor"


def regroup(arrays: list[Array], layouts: Iterable[Structure] | None) -> list[Any]:
    """Return the outputs as the user gets them: a sequence is a list, and an empty optional is None."""
    if layouts is None:
        return arrays
    remaining = iter(arrays)
    outputs: list[Any] = []
    for layout in layouts:
        if isinstance(layout, SequenceStructure):
            outputs.append(list(islice(remaining, layout.length)))
        else:
            outputs.append(None if layout is None else next(remaining))
    return outputs
