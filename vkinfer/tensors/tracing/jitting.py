"""`jit`: a function of tensors, traced once for each signature and replayed as one fused plan."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from vkinfer.core.errors import InputError, KindError, PerformanceWarning
from vkinfer.runtime import DeviceArray, Engine, TracedFunction
from vkinfer.tensors.array import Tensor, device_array_of
from vkinfer.tensors.execution import device_for, require_writable
from vkinfer.tensors.host import as_array
from vkinfer.tensors.traced import TRACE
from vkinfer.tensors.tracing import changes
from vkinfer.tensors.tracing.nesting import rebuild
from vkinfer.tensors.tracing.programs import Program, Programs, replay
from vkinfer.tensors.tracing.reach import Reach, Route
from vkinfer.tensors.tracing.recording import record

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Sequence

    from vkinfer.core.dtypes import Array
    from vkinfer.tensors.tracing.guards import Guards

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 128
MAX_COPIED_BYTES = 64 << 20
"""For the copies of arrays that only a function's older traces compare with."""
MAX_ITEMS = 4096
"""To check a longer list or dictionary in each call would take as long as a trace."""
MAX_EXACT_VARIANTS = 4
"""Of one signature. A gradient whose closure has a new batch in each call would check them all in vain."""
MAX_EXACT_ITEMS = 128
"""Where a function may as well run again, that is cheaper than to search a longer list, such as one of batches."""

_TRACING = threading.RLock()
"""A trace puts tensors in the places of arrays, where another thread's trace must not find them."""


@dataclass(frozen=True, eq=False)
class _Replay:
    """A program, and how to call it. `sources` are the places of its inputs, of which it writes those in `changed`."""

    guards: Guards | None
    program: Program
    sources: Sequence[int]
    constants: Sequence[Array]
    changed: Sequence[int]
    form: Any


def _kind(argument: Any) -> Any:
    """Return enough of an argument to tell most traces apart. Their guards check the rest."""
    if isinstance(argument, Tensor | np.ndarray):
        return argument.shape, argument.dtype
    kind = type(argument)
    if isinstance(argument, float | complex | np.generic):
        return kind, repr(argument)  # NaN equals nothing.
    if isinstance(argument, tuple | list | dict | slice) or hasattr(argument, "__dict__") or hasattr(kind, "__slots__"):
        return kind
    return kind, argument


def _targets(changed: Sequence[int], operands: Sequence[Any]) -> list[DeviceArray]:
    """Return the inputs that a call writes. The trace took each for the only view of its storage."""
    views = Counter(operand.allocation for operand in operands if isinstance(operand, DeviceArray))
    targets = [operands[place] for place in changed]
    for target in targets:
        if not isinstance(target, DeviceArray):
            raise InputError("a jitted function cannot write to an array: pass a tensor")
        if views[target.allocation] > 1:
            raise InputError("a jitted function writes to a tensor that shares storage with another of its inputs")
        require_writable(target)
    return targets


class _Traces:
    """The traces of one function. `exact` is as for `record`."""

    def __init__(self, function: Callable[..., Any], exact: bool) -> None:
        self._function, self._exact = function, exact
        self._by_signature: dict[Hashable, tuple[_Replay, ...]] = {}
        self._by_age: OrderedDict[_Replay, Hashable] = OrderedDict()
        self._lock = threading.Lock()
        self._programs = Programs()
        self._runner = functools.cache(lambda device: TracedFunction(Engine(device), replay, provisional_plans=False))
        self._inputs = Route.ARGUMENT if exact else Route.ATTRIBUTE
        self._kept = self._obstacles = 0

    def call(self, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        signature = (*map(_kind, arguments), *options, *map(_kind, options.values()))
        roots = self._function, list(arguments), options
        kept = self._kept
        found = self._find(signature, roots)
        if found is None:
            with _TRACING:
                found = None if kept == self._kept else self._find(signature, roots)  # Another thread may have traced.
                if found is None:
                    return self._trace(signature, roots)
        return self._run(*found)

    def _find(self, signature: Hashable, roots: Sequence[Any]) -> tuple[_Replay, list[Any]] | None:
        try:
            candidates = self._by_signature.get(signature, ())
        except TypeError as error:
            raise KindError(
                f"a jitted function takes tensors, arrays, objects with attributes and hashable values: {error}"
            ) from None
        for candidate in candidates:
            assert candidate.guards is not None
            if (values := candidate.guards.check(roots)) is not None:
                with self._lock:
                    if candidate in self._by_age:
                        self._by_age.move_to_end(candidate)
                return candidate, values
        return None

    def _run(self, trace: _Replay, values: Sequence[Any], stored: Sequence[Tensor] = ()) -> Any:
        leaves = [values[place] for place in trace.sources]
        operands = [device_array_of(leaf) if isinstance(leaf, Tensor) else as_array(leaf) for leaf in leaves]
        into = _targets(trace.changed, operands) if trace.changed else ()
        device = next((x.device for x in operands if isinstance(x, DeviceArray)), None) or device_for(None)
        operands += trace.constants
        results, _ = self._runner(device)(operands, trace.program, keep=True, into=into)
        for tensor in reversed(stored):
            tensor._held = results.pop()
            tensor._device = device.info
        return rebuild(trace.form, map(Tensor, results[len(into) :]))

    def _trace(self, signature: Hashable, roots: Sequence[Any]) -> Any:
        """Arrays on attributes are inputs, unless the function does with one what only NumPy can."""
        reach = Reach(roots, self._inputs, max_items=MAX_EXACT_ITEMS if self._exact else MAX_ITEMS)
        if all(place.route is Route.ARGUMENT for place in reach.inputs):
            return self._attempt(signature, roots, reach)
        before = reach.to_guards()
        try:
            return self._attempt(signature, roots, reach)
        except Exception:
            if before.check(roots) is None:  # A second run would repeat what could not be undone.
                raise
        result = self._attempt(signature, roots, Reach(roots, Route.ARGUMENT, max_items=MAX_ITEMS))
        self._inputs = Route.ARGUMENT
        return result

    def _attempt(self, signature: Hashable, roots: Sequence[Any], reach: Reach) -> Any:
        try:
            made = record(roots, reach, exact=self._exact)
            program, constants = self._programs.find(signature, made.inputs, made.outputs)
            trace = _Replay(made.guards, program, made.sources, constants, made.changed, made.form)
            result = self._run(trace, made.values, made.stored)
        except BaseException:
            changes.undo(reach)
            raise
        if made.guards is not None:
            self._keep(signature, trace)
        elif not self._exact:
            self._warn(made.obstacle)
        return result

    def _keep(self, signature: Hashable, trace: _Replay) -> None:
        self._kept, self._obstacles = self._kept + 1, 0
        with self._lock:
            self._by_age[trace] = signature
            alike = (trace, *self._by_signature.get(signature, ()))
            if self._exact and len(alike) > MAX_EXACT_VARIANTS:
                self._by_age.pop(alike[-1], None)
                alike = alike[:-1]
            self._by_signature[signature] = alike
            while len(self._by_age) > MAX_TRACES or self._older_bytes(trace) > MAX_COPIED_BYTES:
                oldest, key = self._by_age.popitem(last=False)
                if others := tuple(other for other in self._by_signature.pop(key, ()) if other is not oldest):
                    self._by_signature[key] = others

    def _older_bytes(self, newest: _Replay) -> int:
        copies = {copy for trace in self._by_age if trace.guards for _, copy in trace.guards.contents}
        copies -= {copy for _, copy in (newest.guards.contents if newest.guards else ())}
        return sum(len(copy.bytes) for copy in copies)

    def _warn(self, obstacle: str) -> None:
        """A function that only sets something up in its first calls is no cause for a warning."""
        self._obstacles += 1
        if self._obstacles == 3:
            name = getattr(self._function, "__qualname__", type(self._function).__name__)
            warnings.warn(
                f"jit traces {name} again in each call, since it {obstacle}", PerformanceWarning, stacklevel=6
            )


def wraps(function: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `functools.wraps`, but leave out a callable object's attributes, whose copies would go stale."""
    return functools.wraps(function, updated=functools.WRAPPER_UPDATES if inspect.isroutine(function) else ())


def traced(function: Callable[P, R], *, exact: bool) -> Callable[P, R]:
    """Return a function that replays traces of this one. `exact` is as for `record`."""
    traces = _Traces(function, exact)

    @wraps(function)
    def jitted(*arguments: P.args, **options: P.kwargs) -> Any:
        return function(*arguments, **options) if TRACE.get() else traces.call(arguments, options)

    return jitted


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Trace a function once for each signature, and from then on replay it fused, in one submission.

    Tensors count by shape and dtype wherever the function finds them, and so do arrays among its arguments and their
    attributes. All else that it reads counts by value, so a change to an attribute, a closure or a global is noticed.
    """
    if not callable(function):
        raise KindError(f"jit takes a function, not a {type(function).__name__}")
    return traced(function, exact=False)
