"""Puts tensors in the places of arrays for the time of a trace, and undoes what a failed trace has assigned."""

import contextlib
import operator
from typing import Any

from vkinfer.tensors.array import Tensor
from vkinfer.tensors.tracing import places
from vkinfer.tensors.tracing.guards import MISSING
from vkinfer.tensors.tracing.reach import Place, Reach


def _current(place: Place) -> Any:
    assert place.owner is not None
    owner = _current(place.owner) if place.access is places.TUPLE_ITEM and place.owner.owner else place.owner.value
    try:
        return place.access.read(owner, place.key)
    except (AttributeError, LookupError, TypeError):
        return MISSING


def replace(place: Place, old: Any, new: Any) -> None:
    """Put `new` in a writable place, unless something else than `old` has been put there."""
    assert place.owner is not None
    if _current(place) is not old:
        return
    if place.access.write is not None:
        place.access.write(place.owner.value, place.key, new)
        return
    whole = _current(place.owner)
    items = [*whole[: place.key], new, *whole[place.key + 1 :]]
    as_before = len(items) == len(place.owner.value) and all(map(operator.is_, items, place.owner.value))
    replace(place.owner, whole, place.owner.value if as_before else tuple.__new__(type(whole), items))


def undo(reach: Reach) -> None:
    """Give names, attributes and items the values that the search found, so that no tensor without contents stays."""
    for place in reach.places:
        if place.owner and place.access.write and _current(place) is not place.value:
            with contextlib.suppress(IndexError):  # Its list has become shorter.
                place.access.write(place.owner.value, place.key, place.value)
    for place, length in reach.logs:
        del place.value[length:]
    for namespace in reach.namespaces:
        if namespace.access is places.DICT_ITEM:
            attributes = namespace.owner.value
            for name in attributes.keys() - namespace.members.keys():
                if isinstance(attributes[name], Tensor):
                    del attributes[name]
