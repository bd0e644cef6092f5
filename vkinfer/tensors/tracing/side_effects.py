"""Side effects on Python state: swaps values at their sources, detects assignments, and undoes a failed trace's."""

import contextlib
import operator
from typing import Any

from vkinfer.tensors.array import Tensor
from vkinfer.tensors.tracing import sources
from vkinfer.tensors.tracing.guards import MISSING
from vkinfer.tensors.tracing.sources import Reachable, Source


def _current(source: Source) -> Any:
    """Return the value that is at a source now, or `MISSING`."""
    assert source.owner is not None
    owner = _current(source.owner) if source.access is sources.TUPLE_ITEM and source.owner.owner else source.owner.value
    try:
        return source.access.read(owner, source.key)
    except (AttributeError, LookupError, TypeError):
        return MISSING


def replace(source: Source, old: Any, new: Any) -> None:
    """Put `new` at a writable source, unless the source no longer holds `old`."""
    assert source.owner is not None
    if _current(source) is not old:
        return
    if source.access.write is not None:
        source.access.write(source.owner.value, source.key, new)
        return
    parent = _current(source.owner)
    items = [*parent[: source.key], new, *parent[source.key + 1 :]]
    is_original = len(items) == len(source.owner.value) and all(map(operator.is_, items, source.owner.value))
    replace(source.owner, parent, source.owner.value if is_original else tuple.__new__(type(parent), items))


def has_assigned(reachable: Reachable, after: list[Any] | None) -> bool:
    """Say whether a call assigned to any source. `after` is the result of checking the guards after the call.

    A guard accepts another tensor or object of the same kind, so those are compared by identity here.
    """
    held = [reachable.sources[index] for index in reachable.distinct]
    watched = [
        source for source in (*held, *reachable.input_arrays) if source.writable or isinstance(source.value, Tensor)
    ]
    return after is None or any(after[source.index] is not source.value for source in watched)


def undo(reachable: Reachable) -> None:
    """Restore the values that the search found, so that a failed trace leaves no traced tensor in the user's state."""
    for source in reachable.sources:
        if source.owner and source.access.write and _current(source) is not source.value:
            with contextlib.suppress(IndexError):  # The list has become shorter.
                source.access.write(source.owner.value, source.key, source.value)
    for source, length in reachable.append_only_lists:
        del source.value[length:]
    for namespace in reachable.namespaces:
        if namespace.access is sources.DICT_ITEM:
            attributes = namespace.owner.value
            for name in attributes.keys() - namespace.members.keys():
                if isinstance(attributes[name], Tensor):
                    del attributes[name]
