"""A model as the interpreter walks it: plain structures that hold no protobuf."""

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
    """Stands for `length` steps in a row, of which only the last has an output that others read."""

    call: Callable[[Value], Value | None]
    """From the first step's first input to that output, or to None if the steps must run after all."""
    length: int


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """A node, with its lowering found and its attributes bound. An omitted input or output is named ""."""

    op_type: str
    origin: str
    """How errors and profiles name the node. Empty inside a standard operator's body, which the user never saw."""
    call: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    graphs: Mapping[str, Graph] = field(default_factory=dict)
    host_inputs: tuple[int, ...] = ()
    defaults: tuple[tuple[int, Any], ...] = ()
    on_host: bool = False
    shortcut: Shortcut | None = None

    @property
    def reads(self) -> list[str]:
        """The names that the node and its subgraphs use."""
        captured = [name for graph in self.graphs.values() for name in graph.captures]
        return [name for name in (*self.inputs, *captured) if name]


Schedule = list[tuple[Node, list[str]]]
"""Steps in order, each with the names that nothing needs after it."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A model's graph, a subgraph or a function body. A constant that is also an input is that input's default."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    types: Mapping[str, DeclaredType]
    constants: Mapping[str, Value]
    steps: Sequence[Node]
    captures: tuple[str, ...]
    """The names that it takes from enclosing graphs."""

    @cached_property
    def size(self) -> int:
        """The number of nodes, with those of subgraphs and called functions."""
        return sum(1 + sum(graph.size for graph in step.graphs.values()) for step in self.steps)

    @cached_property
    def nesting(self) -> int:
        """The number of levels of subgraphs and calls below this graph."""
        return max((1 + graph.nesting for step in self.steps for graph in step.graphs.values()), default=0)

    @cached_property
    def full_schedule(self) -> Schedule:
        """The schedule for all outputs."""
        return self.schedule(self.outputs)

    def schedule(self, outputs: Iterable[str]) -> Schedule:
        """Choose the steps that `outputs` need."""
        needed = set(outputs)
        chosen = []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                last_uses = {name for name in (*step.reads, *step.outputs) if name and name not in needed}
                needed.update(step.reads)
                chosen.append((step, list(last_uses)))
        return chosen[::-1]


def sort_nodes(steps: Sequence[Node], given: Collection[str]) -> list[Node]:
    """Put every step after those that it reads from. Steps that are in order stay as they are."""
    producers: dict[str, int] = {}
    for index, step in enumerate(steps):
        for name in filter(None, step.outputs):
            if name in producers or name in given:
                raise ModelError(f'{step.origin}: its output "{name}" is already defined')
            producers[name] = index

    sources = [{producers[name] for name in step.reads if name in producers} for step in steps]
    readers: list[list[int]] = [[] for _ in steps]
    for index, awaited in enumerate(sources):
        for source in awaited:
            readers[source].append(index)
    ready = [index for index, awaited in enumerate(sources) if not awaited]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(steps[index])
        for reader in readers[index]:
            sources[reader].remove(index)
            if not sources[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(steps):
        raise ModelError(f"the graph has a cycle through {steps[_on_cycle(sources)].origin}")
    return order


def _on_cycle(sources: Sequence[set[int]]) -> int:
    """Follow what steps still wait for until one repeats. Others may wait for the cycle without being part of it."""
    index = next(index for index, awaited in enumerate(sources) if awaited)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(sources[index])
    return index
