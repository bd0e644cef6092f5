"""Tells, without running a model, which of its nodes the host takes care of."""

from collections.abc import Iterable, Iterator
from enum import Enum

from onnx import TensorProto

from vkinfer.onnx.ir.graph import Graph, Node

_READS_ONLY_SHAPES = {"Shape", "Size", "SequenceLength", "OptionalHasElement"}
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


class Place(Enum):
    """Where a node's work is done."""

    DEVICE = "on the device"
    FOLDED = "shape arithmetic and constants, worked out while a plan is built"
    CONTROL = "control flow and sequences, decided on the host; their tensors stay on the device"
    HOST = "strings and image files, on the host"


def place_nodes(graph: Graph) -> list[tuple[Node, Place]]:
    """Place every node that an output needs, with those in subgraphs and in the model's functions."""
    strings = [name for name in graph.inputs if graph.types[name].element == TensorProto.STRING]
    return list(_place(graph, strings))


def _place(graph: Graph, given: Iterable[str]) -> Iterator[tuple[Node, Place]]:
    known = {*given, *graph.constants}
    for step, _ in graph.full_schedule:
        if step.on_host and step.op_type not in _READS_ONLY_SHAPES:
            structural = step.graphs or "Sequence" in step.op_type or "Optional" in step.op_type
            place = Place.CONTROL if structural else Place.HOST
        elif step.op_type in _READS_ONLY_SHAPES or (known.issuperset(step.reads) and step.op_type not in _RANDOM):
            place = Place.FOLDED
        else:
            place = Place.DEVICE
        if place in (Place.FOLDED, Place.HOST) or (place is Place.CONTROL and known.issuperset(step.reads)):
            known.update(step.outputs)
        if step.origin:
            yield step, place
        for inner in step.graphs.values():
            counter = inner.inputs[:1] if step.op_type == "Loop" else ()
            yield from _place(inner, [*known.intersection(inner.captures), *counter])
