"""The kinds of places in which Python keeps a value, and how to read and write each without running a user's code."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from vkinfer.tensors.tracing.guards import MISSING


class Access(NamedTuple):
    """`read(owner, key)`, and `write(owner, key, value)` if the place can be written."""

    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None] | None = None


def _global(namespace: dict[str, Any], name: str) -> Any:
    return namespace.get(name, MISSING)


def _set_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _cell(function: Any, number: int) -> Any:
    try:
        return function.__closure__[number].cell_contents
    except ValueError:
        return MISSING


def _set_cell(function: Any, number: int, value: Any) -> None:
    if value is MISSING:
        del function.__closure__[number].cell_contents
    else:
        function.__closure__[number].cell_contents = value


def _slot(instance: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(instance)
    except AttributeError:
        return MISSING


def _set_slot(instance: Any, descriptor: Any, value: Any) -> None:
    if value is MISSING:
        descriptor.__delete__(instance)
    else:
        descriptor.__set__(instance, value)


def _set_nth_value(mapping: dict[Any, Any], number: int, value: Any) -> None:
    dict.__setitem__(mapping, list(mapping)[number], value)


def _set_arguments(partial: Any, name: str, arguments: tuple[Any, ...]) -> None:
    state = partial.func, arguments, partial.keywords, vars(partial)
    functools.partial.__setstate__(partial, state)  # type: ignore[attr-defined]


ITEM = Access(operator.getitem, operator.setitem)
LIST_ITEM = Access(list.__getitem__, list.__setitem__)
DICT_ITEM = Access(dict.__getitem__, dict.__setitem__)
NTH_VALUE = Access(lambda mapping, number: dict.__getitem__(mapping, list(mapping)[number]), _set_nth_value)
"""Of a dictionary whose keys are objects, which a guard must not keep alive."""
TUPLE_ITEM = Access(tuple.__getitem__)
GLOBAL = Access(_global, _set_global)
MODULE = Access(_global)
"""An entry of `sys.modules`."""
CELL = Access(_cell, _set_cell)
SLOT = Access(_slot, _set_slot)
CLASS_ATTRIBUTE = Access(lambda kind, name: kind.__dict__[name], type.__setattr__)
ATTRIBUTE = Access(getattr, setattr)
FIXED_ATTRIBUTE = Access(getattr)
PARTIAL_ARGUMENTS = Access(getattr, _set_arguments)
DERIVED = Access(lambda owner, function: function(owner))
"""The key is a function of the owner, such as `len`."""
