"""`jit`: a function of tensors, traced once for each signature and replayed as one fused plan."""

from __future__ import annotations

import functools
import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from vkinfer.core.errors import InputError, KindError
from vkinfer.core.graph import Value, walk
from vkinfer.runtime import Engine, Resident, TracedFunction
from vkinfer.tensors.array import Tensor, resident_of, source_of
from vkinfer.tensors.execution import device_for, require_writable, values_of
from vkinfer.tensors.host import as_array
from vkinfer.tensors.traced import TRACE, Trace

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterator, Sequence

    from vkinfer.gpu import Device

P = ParamSpec("P")
R = TypeVar("R")

MOST_SIGNATURES = 128


def flatten(item: Any, leaves: list[Any]) -> Any:
    """Move the tensors and arrays in nested tuples, lists and dictionaries to `leaves`, and return what is left."""
    kind = type(item)
    if isinstance(item, Tensor | np.ndarray):
        leaves.append(item)
        return None
    if kind is dict:
        return kind, tuple(item), tuple([flatten(part, leaves) for part in item.values()])
    if kind in (list, tuple) or (isinstance(item, tuple) and hasattr(item, "_fields")):
        return kind, None, tuple([flatten(part, leaves) for part in item])
    # Equal numbers can differ in type or in the sign of zero, and NaN equals nothing.
    return (kind, repr(item), _Same(item)) if isinstance(item, float | np.floating) else (kind, item)


class _Same:
    """Carries a number without taking part in comparisons."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same)

    def __hash__(self) -> int:
        return 0


def rebuild(form: Any, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    if len(form) == 2:
        return form[1]
    kind, keys, parts = form
    if isinstance(parts, _Same):
        return parts.item
    items = [rebuild(part, leaves) for part in parts]
    return (
        dict(zip(keys, items, strict=True)) if kind is dict else kind(items) if kind in (list, tuple) else kind(*items)
    )


@dataclass(frozen=True, eq=False)
class _Graph:
    """A trace. Its inputs are the arguments' leaves and then `captured`; its outputs start with those it changed."""

    inputs: Sequence[Value]
    captured: Sequence[Tensor]
    changed: Sequence[int]
    outputs: Sequence[Value]
    form: Any


def _trace(function: Callable[..., Any], form: Any, operands: Sequence[Any], device: Device) -> _Graph:
    trace = Trace(device)
    outer = TRACE.get()
    try:
        TRACE.set(trace)  # In here, or Ctrl-C could leave all later calls tracing.
        leaves = [Tensor(trace.new_input(operand.dtype, operand.shape)) for operand in operands]
        arguments, options = rebuild(form, iter(leaves))
        results: list[Any] = []
        result_form = flatten(function(*arguments, **options), results)
        sources = [source_of(result) for result in results]
    finally:
        TRACE.set(outer)
    changed = {
        place: variable.value for place, (first, variable) in enumerate(trace.inputs) if variable.value is not first
    }
    outputs = [*changed.values(), *values_of(sources)]
    captured = [tensor for tensor, _ in trace.captured.values()]
    return _Graph([first for first, _ in trace.inputs], captured, list(changed), outputs, result_form)


def _replay(inputs: list[Value], graph: _Graph) -> tuple[list[Value], None]:
    """Return the graph's outputs as computed from the runtime's inputs, which know how they lie in memory."""
    new = dict(zip(graph.inputs, inputs, strict=True))
    for value in walk(graph.outputs, lambda value: value.is_constant):
        if value.op is not None and not value.is_constant:
            new[value] = value.with_inputs(tuple(map(new.get, value.inputs, value.inputs)))
    return [new.get(value, value) for value in graph.outputs], None


def _targets(graph: _Graph, operands: Sequence[Any]) -> list[Resident]:
    """Return the inputs that a call writes. The trace took each for the only view of its storage."""
    views = Counter(operand.allocation for operand in operands if isinstance(operand, Resident))
    targets = [operands[place] for place in graph.changed]
    for target in targets:
        if not isinstance(target, Resident):
            raise InputError("a jitted function cannot write to an array: pass a tensor")
        if views[target.allocation] > 1:
            raise InputError("a jitted function writes to a tensor that shares storage with another of its inputs")
        require_writable(target)
    return targets


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Trace a function once for each signature, and from then on replay it fused, in one submission.

    Tensors and arrays among the arguments, also within tuples, lists and dictionaries, count by shape and dtype.
    Every other argument counts by value, and must be hashable.
    """
    if not callable(function):
        raise KindError(f"jit takes a function, not a {type(function).__name__}")
    graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
    lock = threading.Lock()
    runner = functools.cache(lambda device: TracedFunction(Engine(device), _replay, drafts=False))

    @functools.wraps(function)
    def jitted(*arguments: P.args, **options: P.kwargs) -> Any:
        if TRACE.get():
            return function(*arguments, **options)
        leaves: list[Any] = []
        form = flatten((arguments, options), leaves)
        operands = [resident_of(leaf) if isinstance(leaf, Tensor) else as_array(leaf) for leaf in leaves]
        key = (form, *[(operand.shape, operand.dtype) for operand in operands])
        with lock:
            try:
                graph = graphs.get(key)
            except TypeError as error:
                raise KindError(f"a jitted function takes tensors, arrays and hashable values: {error}") from None
            if graph is None:
                graph = graphs[key] = _trace(function, form, operands, _device(operands))
                if len(graphs) > MOST_SIGNATURES:
                    graphs.popitem(last=False)
            graphs.move_to_end(key)
        operands += map(resident_of, graph.captured)
        into = _targets(graph, operands) if graph.changed else ()
        results, _ = runner(_device(operands))(operands, graph, keep=True, into=into)
        return rebuild(graph.form, map(Tensor, results[len(into) :]))

    return jitted


def _device(operands: Sequence[Any]) -> Device:
    return next((operand.device for operand in operands if isinstance(operand, Resident)), None) or device_for(None)
