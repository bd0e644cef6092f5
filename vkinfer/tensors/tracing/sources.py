"""Sources: where a traced function gets each of its values, and how to read and write the value there.

A source is a global, a closure cell, an attribute or an item of another source's value. Reading and writing go to the
underlying storage, so that a user's own `__getattr__` or `__getitem__` does not run.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from vkinfer.tensors.tracing import guards
from vkinfer.tensors.tracing.guards import MISSING
from vkinfer.tensors.tracing.pytree import is_container


class Access(NamedTuple):
    """How to access one kind of source: `read(owner, key)`, and `write(owner, key, value)` if it can be written."""

    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None] | None = None


def _global(namespace: dict[str, Any], name: str) -> Any:
    return namespace.get(name, MISSING)


def _set_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value


def _cell(function: Any, index: int) -> Any:
    try:
        return function.__closure__[index].cell_contents
    except ValueError:
        return MISSING


def _set_cell(function: Any, index: int, value: Any) -> None:
    if value is MISSING:
        del function.__closure__[index].cell_contents
    else:
        function.__closure__[index].cell_contents = value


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


def _set_nth_value(mapping: dict[Any, Any], index: int, value: Any) -> None:
    dict.__setitem__(mapping, list(mapping)[index], value)


def _set_arguments(partial: Any, name: str, arguments: tuple[Any, ...]) -> None:
    state = partial.func, arguments, partial.keywords, vars(partial)
    functools.partial.__setstate__(partial, state)  # type: ignore[attr-defined]


ITEM = Access(operator.getitem, operator.setitem)
LIST_ITEM = Access(list.__getitem__, list.__setitem__)
DICT_ITEM = Access(dict.__getitem__, dict.__setitem__)
NTH_VALUE = Access(lambda mapping, index: dict.__getitem__(mapping, list(mapping)[index]), _set_nth_value)
"""A dictionary's value by position. It is used where the keys are objects, which a guard must not keep alive."""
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
"""A value that is computed from the owner. The key is the function that computes it, such as `len`."""


class Route(enum.IntEnum):
    """How a call reaches a value. The route decides whether an array is an input of the trace or a constant."""

    ARGUMENT = enum.auto()
    """The value is an argument, or is nested in an argument's tuples, lists and dictionaries."""
    ATTRIBUTE = enum.auto()
    """The value is reached through an attribute of an argument or of the function, including the function's defaults.
    """
    OUTSIDE = enum.auto()
    """The value is reached through a closure or a global."""


@dataclass(eq=False, slots=True)
class Source:
    """Where one value comes from, `access.read(owner.value, key)`, and the guard on it, `test(value, expected)`.

    A source without an owner is a root: the function, its arguments, or a namespace that is the same in each call.
    """

    index: int
    """The position of this source in `Reachable.sources`."""
    value: Any
    """The value that the search found."""
    route: Route
    name: str
    """What errors and warnings call the value."""
    owner: Source | None = None
    access: Access = DERIVED
    key: Any = None
    test: Callable[[Any, Any], bool] = guards.any_value
    expected: Any = None

    @property
    def writable(self) -> bool:
        """Whether another value can be put here. An item of a tuple is written by replacing the whole tuple."""
        if self.access is TUPLE_ITEM and self.owner is not None:
            return is_container(self.owner.value) and self.owner.writable
        return self.access.write is not None

    def guard(self, test: Callable[[Any, Any], bool], expected: Any) -> None:
        """Set the test that the value must pass in later calls."""
        self.test, self.expected = test, expected


@dataclass(eq=False)
class Namespace:
    """The attributes of an instance, a class or a module. Each is followed once some code mentions its name."""

    owner: Source
    access: Access
    keys: dict[str, Any]
    """For each attribute that is not followed yet, the key that `access` takes."""
    listing: Source | None = None
    """The source whose guard checks which attributes exist."""
    members: dict[str, Any] = field(default_factory=dict)
    """The attributes and their values at the time of the search. It is empty for slots."""


@dataclass(eq=False)
class Reachable:
    """Everything that a call could read, as the search found it before the call."""

    sources: list[Source] = field(default_factory=list)
    """All sources, each after its owner. The first three are the function, its arguments and its keyword arguments."""
    tensors: list[Source] = field(default_factory=list)
    input_arrays: list[Source] = field(default_factory=list)
    """The NumPy arrays that are inputs of the trace, and are uploaded in each call."""
    constant_arrays: list[Source] = field(default_factory=list)
    """The other arrays and buffers, whose contents are guarded. Even a read-only array can change."""
    generators: list[Source] = field(default_factory=list)
    """The random number generators."""
    append_only_lists: list[tuple[Source, int]] = field(default_factory=list)
    """The lists that the code only appends to, such as logs, with their lengths before the call."""
    distinct: list[int] = field(default_factory=list)
    """As in `Guards`."""
    aliases: list[tuple[int, int]] = field(default_factory=list)
    """As in `Guards`."""
    unrepeatable: list[str] = field(default_factory=list)
    """The names of things that give a new value on each use, such as iterators and clocks."""
    unguarded: list[str] = field(default_factory=list)
    """The names of things that no guard can check, such as files and objects with hidden state."""
    pure: bool = True
    """Whether all code was either searched or is known to have no side effects."""
    reflective: bool = False
    """Whether the code can access attributes without naming them, as with `getattr` or `vars`."""
    namespaces: list[Namespace] = field(default_factory=list)

    def to_guards(self, roots: int = 3) -> guards.Guards:
        """Return the guards that hold for a later call if that call would find the same values.

        The first `roots` sources are given anew to each check.
        """
        fixed = [None if source.owner or source.index < roots else source.value for source in self.sources]
        checks = [
            (source.index, source.access.read, source.owner.index, source.key, source.test, source.expected)
            for source in self.sources
            if source.owner
        ]
        snapshots = [
            (source.index, guards.ArraySnapshot.of(np.asarray(source.value))) for source in self.constant_arrays
        ]
        return guards.Guards(fixed, checks, self.distinct, self.aliases, snapshots)
