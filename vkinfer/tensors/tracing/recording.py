"""Runs a function once under a trace, and decides whether later calls may replay that."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vkinfer.core.errors import InputError
from vkinfer.core.graph import Value, walk
from vkinfer.tensors.array import Tensor, device_array_of, source_of
from vkinfer.tensors.execution import device_for, values_of
from vkinfer.tensors.host import as_array
from vkinfer.tensors.traced import TRACE, Trace, Traced, Variable
from vkinfer.tensors.tracing import changes
from vkinfer.tensors.tracing.guards import Guards, is_plain
from vkinfer.tensors.tracing.libraries import state_of
from vkinfer.tensors.tracing.nesting import flatten
from vkinfer.tensors.tracing.reach import Place, Reach, Route

if TYPE_CHECKING:
    from collections.abc import Sequence

MAX_COMPARED_BYTES = 1 << 20
"""Where a function may as well run again, that is cheaper than to compare larger arrays with copies of them."""


@dataclass(frozen=True)
class Recording:
    """One run. Its outputs are the inputs that it wrote, then its results, then the tensors that it stored."""

    inputs: list[Value]
    sources: list[int]
    """For each input, its place in `values`."""
    values: list[Any]
    changed: list[int]
    outputs: list[Value]
    form: Any
    stored: list[Tensor]
    guards: Guards | None
    """None if it must not be replayed."""
    obstacle: str
    """Why not, as the end of a sentence about the function."""


def record(roots: Sequence[Any], reach: Reach, *, exact: bool) -> Recording:
    """Trace a call. With `exact` nothing is refused, and a replay is allowed only if it is as good as a call.

    Otherwise `print`, and appending plain values to a list, count as ways to watch the tracing and are not repeated.
    """
    obstacle = _foreseen_obstacle(reach, exact)
    guards = None if obstacle else reach.to_guards()
    states = [] if exact else [(place, state_of(place.value)) for place in reach.generators]
    run = _Run(roots, reach)
    for place, state in states:
        if state_of(place.value) != state:
            raise _untrackable(f"draws random numbers (from `{place.name}`)")

    appended = [item for place, length in reach.logs for item in place.value[length:]]
    stored = _tensors_in((None, [*appended, *run.others], None), every_attribute=True) if appended or run.others else []
    if guards is not None and _has_assigned(reach, guards.check(roots)):
        obstacle = "assigns to a name, an attribute or an item outside itself"
    if obstacle:
        stored += _tensors_in(roots) if run.has_survivors() else []
    elif not all(is_plain(other) or isinstance(other, type) for other in run.others):
        obstacle = "returns an object that is no tensor, plain value, tuple, list or dictionary"
    elif stored:
        obstacle = "appends a tensor to a list outside itself"
    elif len(run.values) > len(reach.places):
        obstacle = "gets a tensor in a way that cannot be followed"
    return run.finish(stored, None if obstacle else guards, obstacle)


def _foreseen_obstacle(reach: Reach, exact: bool) -> str:
    # A search of all attributes also finds iterators that the code never touches, so those are no ground to refuse.
    if reach.unrepeatable and not exact and not reach.reflective:
        raise _untrackable(f"uses `{reach.unrepeatable[0]}`, which gives something new each time")
    if hidden := [*reach.unrepeatable, *reach.unguarded]:
        return f"uses `{hidden[0]}`, which cannot be checked for changes"
    if exact and (not reach.pure or reach.logs or reach.generators):
        return "may do more than compute"
    if exact and sum(np.asarray(place.value).nbytes for place in reach.constants) > MAX_COMPARED_BYTES:
        return "reads large arrays"
    return ""


def _untrackable(what: str) -> InputError:
    return InputError(
        f"a jitted function {what}, and a replay would repeat the first value: "
        "get the value outside the function, and pass it in as an array"
    )


def _has_assigned(reach: Reach, after: list[Any] | None) -> bool:
    """The guards accept another tensor or object of the same kind, so those are compared here."""
    held = [reach.places[number] for number in reach.distinct]
    watched = [place for place in (*held, *reach.inputs) if place.writable or isinstance(place.value, Tensor)]
    return after is None or any(after[place.number] is not place.value for place in watched)


def _tensors_in(roots: Sequence[Any], *, every_attribute: bool = False) -> list[Tensor]:
    return [place.value for place in Reach(roots, Route.ARGUMENT, every_attribute=every_attribute).tensors]


class _Run:
    """Calls the function under a trace."""

    def __init__(self, roots: Sequence[Any], reach: Reach) -> None:
        self.values = [place.value for place in reach.places]
        """Those of the places, and then the tensors that the run met although the search did not."""
        self.others: list[Any] = []
        """All in the result that is no tensor."""
        self._given = [place for place in reach.tensors if place.route is Route.ARGUMENT]
        self._trace = trace = Trace(device_array_of(self._given[0].value).device if self._given else device_for(None))
        self._sources: dict[Variable, int] = {}
        function, arguments, options = roots
        leaves: list[Any] = []
        loans: list[tuple[Place, Tensor]] = []
        outer = TRACE.get()
        try:
            TRACE.set(trace)  # In here, or Ctrl-C could leave all later calls tracing.
            self._lend(reach, loans)
            self._form = flatten(function(*arguments, **options), leaves, self.others)
            self._results = values_of([source_of(leaf) for leaf in leaves])
        finally:
            TRACE.set(outer)
            for place, tensor in reversed(loans):
                changes.replace(place, tensor, place.value)
        self._originals = [(weakref.ref(new), place.value) for place, new in loans if isinstance(place.value, Tensor)]
        numbers = {id(place.value): place.number for place in reach.tensors}
        for tensor, traced in trace.captured.values():
            if id(tensor) not in numbers:
                numbers[id(tensor)] = len(self.values)
                self.values.append(tensor)
            self._sources[traced.variable] = numbers[id(tensor)]

    def _lend(self, reach: Reach, loans: list[tuple[Place, Tensor]]) -> None:
        """Put traced tensors in the places of the arrays that are inputs, and of the arguments that are tensors.

        A tensor that the function can also find elsewhere stays itself, so that `is` still knows it.
        """
        shared = {first for _, first in reach.aliases}
        for place in self._given:
            data = place.value._data
            if place.owner and not place.owner.owner and place.number not in shared:
                loans.append((place, Tensor(data)))
        for place in reach.inputs:
            array = as_array(place.value)
            traced = self._trace.new_input(array.dtype, array.shape)
            self._sources[traced.variable] = place.number
            loans.append((place, Tensor(traced)))
        for place, tensor in loans:
            changes.replace(place, place.value, tensor)

    def has_survivors(self) -> bool:
        """Say whether anything still refers to a tensor of the trace. If not, there is no need to search for one."""
        trace = self._trace
        return len(trace.alive) > len(trace.captured) or any(new() is not None for new, _ in self._originals)

    def finish(self, reached: list[Tensor], guards: Guards | None, obstacle: str) -> Recording:
        """Return the recording. Those of `reached` that the run made become outputs."""
        trace = self._trace
        trace.captured.clear()  # It is part of a cycle, which would keep the tensors' storage until a collection.
        originals = {id(stand_in()): original for stand_in, original in self._originals}
        stored, kept = [], []
        for key, tensor in {id(tensor): tensor for tensor in reached}.items():
            if key in originals:
                tensor._held = originals[key]._held
            elif isinstance(tensor._held, Traced) and tensor._held.trace is trace:
                stored.append(tensor)
                kept.append(tensor._held.read())
        written = [variable.value for first, variable in trace.inputs if variable.value is not first]
        outputs = [*written, *self._results, *kept]
        used, given = set(walk(outputs)), {place.number for place in self._given}
        # An array is uploaded only if it is used. Unused tensors among the arguments still choose the device.
        inputs = [
            (first, variable)
            for first, variable in trace.inputs
            if first in used or variable.value is not first or self._sources[variable] in given
        ]
        return Recording(
            [first for first, _ in inputs],
            [self._sources[variable] for _, variable in inputs],
            self.values,
            [position for position, (first, variable) in enumerate(inputs) if variable.value is not first],
            outputs,
            self._form,
            stored,
            guards,
            obstacle,
        )
