"""A loaded model: the graph that the interpreter walks, as plain data classes that hold no protobuf messages."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from vkinfer.core.errors import ModelError

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

    from vkinfer.core.graph import Value
    from vkinfer.onnx.ir.declarations import DeclaredType


@dataclass(frozen=True)
class Shortcut:
    """A faster way to trace `length` consecutive nodes. Only the last of them has an output that other nodes read."""

    call: Callable[[Value], Value | None]
    """Maps the first node's first input to that output. It returns None if the nodes must be traced one by one."""
    length: int


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """An ONNX node that is bound to its lowering and attributes. An omitted input or output has the name ""."""

    op_type: str
    origin: str
    """The node's name in errors and profiles. Empty inside a standard operator's body, which users never wrote."""
    call: Callable[..., Any]
    """The lowering, with the attributes that are not graphs already applied."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    graphs: Mapping[str, Graph] = field(default_factory=dict)
    host_inputs: tuple[int, ...] = ()
    """The positions of the inputs that the lowering receives as NumPy arrays."""
    defaults: tuple[tuple[int, Any], ...] = ()
    """Pairs of a position and the value that the lowering receives if that input is omitted."""
    on_host: bool = False
    shortcut: Shortcut | None = None

    @property
    def reads(self) -> list[str]:
        """The names that the node and its subgraphs use."""
        captured = [name for graph in self.graphs.values() for name in graph.captures]
        return [name for name in (*self.inputs, *captured) if name]


Schedule = list[tuple[Node, list[str]]]
"""Nodes in execution order, each with the names that are dead after it."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's graph, a subgraph or a function body. A constant that is also an input is that input's default."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: Mapping[str, DeclaredType]
    constants: Mapping[str, Value]
    nodes: Sequence[Node]
    captures: tuple[str, ...]
    """The names that this graph reads from enclosing graphs."""

    @cached_property
    def size(self) -> int:
        """The number of nodes, with those of subgraphs and called functions."""
        return sum(1 + sum(graph.size for graph in node.graphs.values()) for node in self.nodes)

    @cached_property
    def nesting(self) -> int:
        """The number of levels of subgraphs and calls below this graph."""
        return max((1 + graph.nesting for node in self.nodes for graph in node.graphs.values()), default=0)

    @cached_property
    def full_schedule(self) -> Schedule:
        """The schedule for all outputs."""
        return self.schedule(self.outputs)

    def schedule(self, outputs: Iterable[str]) -> Schedule:
        """Return the schedule of the nodes that `outputs` depend on."""
        needed = set(outputs)
        chosen = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                last_uses = {name for name in (*node.reads, *node.outputs) if name and name not in needed}
                needed.update(node.reads)
                chosen.append((node, list(last_uses)))
        return chosen[::-1]


def sort_nodes(nodes: Sequence[Node], given: Collection[str]) -> list[Node]:
    """Sort the nodes topologically. Nodes that are already in a valid order keep it."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers or name in given:
                raise ModelError(f'{node.origin}: its output "{name}" is already defined')
            producers[name] = index

    sources = [{producers[name] for name in node.reads if name in producers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, unsorted in enumerate(sources):
        for source in unsorted:
            readers[source].append(index)
    ready = [index for index, unsorted in enumerate(sources) if not unsorted]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            sources[reader].remove(index)
            if not sources[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        raise ModelError(f"the graph has a cycle through {nodes[_on_cycle(sources)].origin}")
    return order


def _on_cycle(sources: Sequence[set[int]]) -> int:
    """Return the index of a node on a cycle, by following unsorted dependencies until one repeats.

    An unsorted node is not always on the cycle: it may only depend on a node that is.
    """
    index = next(index for index, unsorted in enumerate(sources) if unsorted)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(sources[index])
    return index
