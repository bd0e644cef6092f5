"""Finds all that a call could read: its arguments, closures and globals, and what those lead to.

Python does not report reads, so the search goes by the names in the bytecode. It follows an attribute of any object
that it meets if any function that it meets mentions that name. That finds more than a call reads, which can cost a
needless trace but gives no stale result.
"""

from __future__ import annotations

import array
import builtins
import contextvars
import ctypes
import enum
import functools
import importlib.util
import io
import logging
import math
import operator
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, MappingView, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import numpy as np

from vkinfer.kernels.base.encoding import DTYPE_CODES
from vkinfer.tensors.array import Tensor
from vkinfer.tensors.tracing import guards, libraries, places
from vkinfer.tensors.tracing.bytecode import Names, names_in
from vkinfer.tensors.tracing.guards import MISSING, is_plain
from vkinfer.tensors.tracing.libraries import Origin, origin_of, package_of
from vkinfer.tensors.tracing.nesting import is_nest
from vkinfer.tensors.tracing.places import Access

MAX_PLACES = 50_000
"""The search gives up beyond this many."""

_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
}
"""Objects that only pass on to these attributes of theirs."""
_BUFFERS = (bytearray, memoryview, array.array, ctypes.Array, ctypes._SimpleCData, np.void)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_CONSTRUCTORS = frozenset(["__init__", "__new__", "__post_init__"])
_ONLY_BY_NAME = frozenset(
    [
        *_CONSTRUCTORS,
        *("__eq__", "__repr__", "__del__", "__init_subclass__", "__class_getitem__", "__subclasshook__"),
        *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__annotate_func__", "__replace__"),
    ]
)
"""Other special methods run without being named, so they are always followed."""
_IMMUTABLE_TYPE = 1 << 8
"""Py_TPFLAGS_IMMUTABLETYPE."""


class Route(enum.IntEnum):
    """How a call comes by a value."""

    ARGUMENT = enum.auto()
    """As an argument, or in tuples, lists and dictionaries that are one."""
    ATTRIBUTE = enum.auto()
    """Through an attribute of an argument or of the function, which includes its defaults."""
    OUTSIDE = enum.auto()
    """Through a closure or a global."""


@dataclass(eq=False, slots=True)
class Place:
    """Somewhere that holds a value. Without an owner it is a root, or a namespace that is the same in each call."""

    number: int
    value: Any
    route: Route
    name: str
    owner: Place | None = None
    access: Access = places.DERIVED
    key: Any = None
    test: Callable[[Any, Any], bool] = guards.always
    expected: Any = None

    @property
    def writable(self) -> bool:
        """An item of a tuple is written by replacing the tuple."""
        if self.access is places.TUPLE_ITEM and self.owner is not None:
            return is_nest(self.owner.value) and self.owner.writable
        return self.access.write is not None

    def expect(self, test: Callable[[Any, Any], bool], expected: Any) -> None:
        self.test, self.expected = test, expected


@dataclass(eq=False)
class _Namespace:
    """The attributes of an instance, a class or a module, of which more are followed as more names turn up."""

    owner: Place
    access: Access
    keys: dict[str, Any]
    """For each attribute that is not followed yet, the key that `access` takes."""
    listing: Place | None = None
    """Guards which of the attributes exist."""
    members: dict[str, Any] = field(default_factory=dict)
    """Of a class or a module, the values."""


class Reach:
    """What can be reached from a function, the list of its positional arguments and the dictionary of the others.

    Arrays are inputs up to the route `inputs`, and constants beyond it. A container of more than `max_items` that is
    no argument is not searched, and counts as unguarded.
    """

    def __init__(
        self, roots: Sequence[Any], inputs: Route, *, every_attribute: bool = False, max_items: float = math.inf
    ) -> None:
        self.places: list[Place] = []
        self.tensors: list[Place] = []
        self.inputs: list[Place] = []
        """The arrays that are inputs."""
        self.constants: list[Place] = []
        """The other arrays and buffers, unless they are read-only."""
        self.generators: list[Place] = []
        self.logs: list[tuple[Place, int]] = []
        """Lists that the code only appends to, with their lengths."""
        self.distinct: list[int] = []
        self.aliases: list[tuple[int, int]] = []
        self.unrepeatable: list[str] = []
        """Iterators and clocks, by name."""
        self.unguarded: list[str] = []
        """Files, and objects whose state is hidden, by name."""
        self.pure = True
        """Whether all code was either followed or is known to have no effects."""
        self.reflective = every_attribute
        """Whether the code can get at attributes without naming them."""
        self.namespaces: list[_Namespace] = []
        self._last_input = inputs
        self._max_items = max_items
        self._by_identity = False
        self._attributes = {"__wrapped__"}
        self._read = {"__wrapped__"}
        self._strings: set[str] = set()
        self._dotted: dict[str, set[str]] = {}
        self._packages: set[str] = set()
        self._seen: dict[int, Place] = {}
        self._scanned: set[tuple[int, int]] = set()
        self._classes: dict[type, Place] = {}
        self._constructed: set[type] = set()
        self._libraries: dict[tuple[int, str], tuple[Place, set[str]]] = {}
        self._near: deque[Place] = deque()
        self._far: deque[Place] = deque()
        function, arguments, options = roots
        self._near.append(self._fixed(function, Route.ATTRIBUTE, "the function"))
        for root in (arguments, options):
            self._near.append(self._fixed(root, Route.ARGUMENT, "an argument"))
        self._search()

    def to_guards(self) -> guards.Guards:
        """Return the conditions under which another call finds the same."""
        fixed = [None if place.owner or place.number < 3 else place.value for place in self.places]
        checks = [
            (place.number, place.access.read, place.owner.number, place.key, place.test, place.expected)
            for place in self.places
            if place.owner
        ]
        contents = [(place.number, guards.Contents.of(np.asarray(place.value))) for place in self.constants]
        return guards.Guards(fixed, checks, self.distinct, self.aliases, contents)

    # The search

    def _search(self) -> None:
        """Outside places wait for the others, so that what lies on both routes counts as an attribute."""
        while self._near or self._far:
            if len(self.places) > MAX_PLACES:
                self.unguarded.append((self._near or self._far)[0].name)
                break
            while self._near:
                self._enter(self._near.popleft())
            self._follow_names()
            if not self._near:
                while self._far:
                    self._enter(self._far.popleft())
                self._follow_names()
        if self._by_identity:
            for number in self.distinct:
                self._measure(self.places[number], id)
        names = frozenset(self._attributes | self._strings)
        for namespace in self.namespaces:
            if listing := namespace.listing:
                listing.key = tuple if self.reflective else names.intersection
                listing.value = listing.key(namespace.members)
                listing.expect(operator.eq, listing.value)

    def _fixed(self, value: Any, route: Route, name: str) -> Place:
        self.places.append(Place(len(self.places), value, route, name))
        return self.places[-1]

    def _add(self, owner: Place, access: Access, key: Any, name: str = "", route: Route = Route.ATTRIBUTE) -> Place:
        value, route = access.read(owner.value, key), max(route, owner.route)
        self.places.append(Place(len(self.places), value, route, name or owner.name, owner, access, key))
        return self.places[-1]

    def _follow(
        self, owner: Place, access: Access, key: Any, name: str = "", route: Route = Route.ATTRIBUTE, read: bool = True
    ) -> None:
        place = self._add(owner, access, key, name, route)
        if not read and type(place.value) is list:
            place.expect(guards.same_type, list)
            self.logs.append((place, len(place.value)))
        else:
            (self._far if place.route is Route.OUTSIDE else self._near).append(place)

    def _measure(self, owner: Place, function: Callable[[Any], Any]) -> None:
        place = self._add(owner, places.DERIVED, function)
        place.expect(guards.same_value, place.value)
        self._note_strings(place.value)

    def _note_strings(self, value: Any) -> None:
        for item in value if type(value) is tuple else [value]:
            if type(item) is str:
                self._strings.add(item)

    def _enter(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if is_plain(value) or kind is object:
            place.expect(guards.same_value, value)
            self._note_strings(value)
        elif issubclass(kind, np.ndarray):
            self._array(place)
        elif issubclass(kind, type | types.ModuleType):
            place.expect(guards.never, value)
            (self._class_as_value if issubclass(kind, type) else self._module)(place)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._builtin(place)
        elif issubclass(kind, tuple | types.MethodType) or self._is_new(place):
            self._object(place)

    def _is_new(self, place: Place) -> bool:
        first = self._seen.setdefault(id(place.value), place)
        if first is not place:
            self.aliases.append((place.number, first.number))
        elif place.owner:
            self.distinct.append(place.number)
        return first is place

    # Data

    def _array(self, place: Place) -> None:
        value = place.value
        place.expect(guards.same_array, (type(value), value.shape, value.dtype))
        fits = type(value) is np.ndarray and value.dtype in DTYPE_CODES
        if place.route <= self._last_input and place.writable and (fits or place.route is Route.ARGUMENT):
            self.inputs.append(place)
        elif value.dtype.hasobject:
            self._follow(place, places.DERIVED, np.ndarray.tolist)
        elif isinstance(value, np.ma.MaskedArray):
            self.unguarded.append(place.name)
        elif guards.is_read_only(value):
            place.expect(guards.same_read_only, weakref.ref(value))
        else:
            self.constants.append(place)

    def _object(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        place.expect(guards.same_type, kind)
        if issubclass(kind, Tensor):
            place.expect(guards.same_tensor, guards.tensor_kind(value))
            self.tensors.append(place)
        elif kind is types.FunctionType:
            self._function(place)
        elif issubclass(kind, libraries.GENERATORS):
            self._generator(place)
        elif issubclass(kind, logging.Logger | io.IOBase):
            self.pure = False
            if issubclass(kind, io.IOBase) and value not in (sys.stdout, sys.stderr):
                self.unguarded.append(place.name)
        elif issubclass(kind, _LOCKS):
            pass
        elif package_of(kind.__module__) == "vkinfer":
            place.expect(guards.same_value, value)
            if not is_dataclass(kind):  # A session or a model, and no description such as `DeviceInfo`.
                self.unguarded.append(place.name)
        elif kind is np.ufunc and "(vectorized)" in value.__name__:  # `frompyfunc` does not show its function.
            self.unguarded.append(place.name)
        elif kind in _PARTS:
            self._parts(place, kind)
        elif kind in (list, tuple, dict) and self._is_too_large(place):
            self.unguarded.append(place.name)
        else:
            understood = self._items(place) or self._holder(place)
            if kind not in (list, tuple, dict):
                self._instance(place, understood)

    def _is_too_large(self, place: Place) -> bool:
        long = place.route is not Route.ARGUMENT and len(place.value) > self._max_items
        return long or place.value is sys.modules

    def _generator(self, place: Place) -> None:
        if isinstance(place.value, random.SystemRandom):
            self.unrepeatable.append(place.name)
        else:
            self.generators.append(place)

    def _parts(self, place: Place, kind: type) -> None:
        for name in _PARTS[kind]:
            self._follow(place, places.FIXED_ATTRIBUTE, name)
        if kind is functools.partial:
            self._follow(place, places.PARTIAL_ARGUMENTS, "args")

    def _items(self, place: Place) -> bool:
        """Follow what a container holds. Return whether it is one."""
        value, kind = place.value, type(place.value)
        route = Route.ARGUMENT if is_nest(value) else Route.ATTRIBUTE
        if issubclass(kind, dict) and all(map(is_plain, value)):
            self._measure(place, tuple)
            if len(value) > 16 and all(map(is_plain, dict.values(value))):
                self._measure(place, _values)
            else:
                for key in value:
                    self._follow(place, places.DICT_ITEM, key, route=route)
        elif issubclass(kind, dict):
            self._follow(place, places.DERIVED, tuple)
            for number in range(len(value)):
                self._follow(place, places.NTH_VALUE, number, route=route)
        elif issubclass(kind, list | tuple | deque):
            if len(value) > 16 and all(map(is_plain, value)):
                self._measure(place, tuple)
            else:
                self._measure(place, len)
                access = {list: places.LIST_ITEM, tuple: places.TUPLE_ITEM, deque: places.ITEM}
                chosen = next(access[base] for base in access if issubclass(kind, base))
                for number in range(len(value)):
                    self._follow(place, chosen, number, route=route)
        elif issubclass(kind, set | frozenset | MappingView):
            self._follow(place, places.DERIVED, tuple)
        elif kind is types.MappingProxyType:
            self._follow(place, places.DERIVED, _pairs)
        else:
            return False
        return True

    def _holder(self, place: Place) -> bool:
        """Follow what one of Python's other holders of a value has in it. Return whether it is one."""
        kind = type(place.value)
        if issubclass(kind, _BUFFERS):
            self.constants.append(place)
        elif issubclass(kind, weakref.ref):
            self._follow(place, places.DERIVED, weakref.ref.__call__)
        elif kind is contextvars.ContextVar:
            self._follow(place, places.DERIVED, operator.methodcaller("get", MISSING))
        elif issubclass(kind, functools.partial):
            self._parts(place, functools.partial)
        else:
            return False
        return True

    def _instance(self, place: Place, understood: bool) -> None:
        value, kind = place.value, type(place.value)
        written = [base for base in kind.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE]
        slots = {
            name: member
            for base in written
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        }
        origin = self._origin_of_class(kind)
        self.reflective |= kind in (operator.attrgetter, operator.methodcaller)
        if origin is Origin.STANDARD and callable(value):
            self._library_call(place)
        if kind in (weakref.ProxyType, weakref.CallableProxyType) or (
            origin is Origin.INSTALLED and hasattr(kind, "__array__")
        ):
            self.unguarded.append(place.name)
            return
        has_dict = any("__dict__" in vars(base) for base in kind.__mro__) or issubclass(kind, threading.local)
        if origin is not Origin.PROGRAM and issubclass(kind, Iterator):
            self.unrepeatable.append(place.name)
            return
        if issubclass(kind, int | float | str | bytes) or not (has_dict or slots or understood):
            place.expect(guards.same_value, value)
            hashing: Any = kind.__hash__
            is_code = callable(value) or hasattr(kind, "__get__")
            if origin is not Origin.PROGRAM and not is_code and hashing in (None, object.__hash__):
                self.unguarded.append(place.name)
        elif issubclass(kind, enum.Enum) or (callable(value) and not written and not understood):
            place.expect(guards.never, value)
        if has_dict:
            self._namespace(self._add(place, places.FIXED_ATTRIBUTE, "__dict__"), places.DICT_ITEM)
        if slots:
            self.namespaces.append(_Namespace(place, places.SLOT, slots))
        self._class(kind, place.route)

    # Attributes

    def _namespace(self, owner: Place, access: Access, listed: Place | None = None) -> None:
        listed = listed or owner
        members = dict(listed.value)
        listing = self._add(listed, places.DERIVED, len)
        self.namespaces.append(_Namespace(owner, access, {name: name for name in members}, listing, members))

    def _follow_names(self) -> None:
        for namespace in self.namespaces:
            for name in [name for name in namespace.keys if self._is_wanted(namespace, name)]:
                read = self.reflective or name in self._read or name in self._strings
                self._follow(namespace.owner, namespace.access, namespace.keys.pop(name), name, read=read)
        for place, done in self._libraries.values():
            # Of a library's many names, take only those that the code spells out after this one.
            members = getattr(place.value, "__dict__", {})
            names = self._dotted.get(place.name) or members.keys() & self._attributes
            for name in sorted(names - done):
                done.add(name)
                if hasattr(place.value, name):
                    self._follow(place, places.FIXED_ATTRIBUTE, name, name, Route.OUTSIDE)

    def _is_wanted(self, namespace: _Namespace, name: Any) -> bool:
        owner, member = namespace.owner.value, namespace.members.get(name)
        if name in self._attributes:
            return True
        if not isinstance(name, str):
            return False
        if name.startswith("__") and name.endswith("__"):
            if not isinstance(owner, type) or not isinstance(member, types.FunctionType | staticmethod):
                return False
            return name not in _ONLY_BY_NAME or (name in _CONSTRUCTORS and owner in self._constructed)
        if not self.reflective:
            return False
        if namespace.access is places.CLASS_ATTRIBUTE and isinstance(member, types.FunctionType):
            # A method's name may be put together, as in "visit_" + kind.
            return any(name[:end] in self._strings for end in range(2, len(name) + 1))
        return not name.startswith("_abc_")

    def _origin(self, namespace: dict[str, Any]) -> Origin:
        origin = origin_of(namespace)
        return Origin.PROGRAM if package_of(namespace.get("__name__")) in self._packages else origin

    def _origin_of_class(self, kind: type) -> Origin:
        if kind.__module__ == "types" and not kind.__flags__ & _IMMUTABLE_TYPE:  # `make_dataclass` says so.
            return Origin.PROGRAM
        return self._origin(getattr(sys.modules.get(kind.__module__), "__dict__", {}))

    def _class(self, kind: type, route: Route) -> None:
        for base in kind.__mro__:
            if base not in self._classes and not base.__flags__ & _IMMUTABLE_TYPE:
                place = self._classes[base] = self._fixed(base, max(route, Route.ATTRIBUTE), base.__name__)
                self._namespace(place, places.CLASS_ATTRIBUTE, self._fixed(vars(base), route, base.__name__))

    def _class_as_value(self, place: Place) -> None:
        kind = place.value
        if self._origin_of_class(kind) is Origin.STANDARD:
            self._library_call(place)
            if package_of(kind.__module__) not in libraries.PURE_PACKAGES:
                self._libraries.setdefault((id(kind), place.name), (place, set()))
        else:
            self._constructed.update(kind.__mro__)
            self._class(kind, place.route)

    def _module(self, place: Place) -> None:
        namespace = vars(place.value)
        if self._origin(namespace) is not Origin.PROGRAM:
            self._libraries.setdefault((id(place.value), place.name), (place, set()))
        elif self._seen.setdefault(id(place.value), place) is place:
            owner = self._fixed(namespace, Route.OUTSIDE, place.name)
            self._namespace(owner, places.DICT_ITEM)
            if "__getattr__" in namespace:
                self._follow(owner, places.DICT_ITEM, "__getattr__")

    # Code

    def _builtin(self, place: Place) -> None:
        value = place.value
        owner = value.__self__
        if owner is None or isinstance(owner, type | types.ModuleType):
            place.expect(guards.same_value, value)
            self._library_call(place)
        else:
            place.expect(guards.same_type, type(value))
            self._measure(place, operator.attrgetter("__name__"))
            if value.__name__ == "append":
                self.pure = False
            else:
                self._follow(place, places.FIXED_ATTRIBUTE, "__self__")

    def _library_call(self, place: Place) -> None:
        """Note what a function or a class of the standard library or NumPy does, since its code is not followed."""
        value = place.value
        if type(value) is types.FunctionType:  # `functools.wraps` may have given it another's name and module.
            name, module = value.__code__.co_name, value.__globals__.get("__name__")
        else:
            name, module = getattr(value, "__qualname__", ""), getattr(value, "__module__", None)
        package = package_of(module or type(value).__module__).lstrip("_")
        if name in libraries.UNREPEATABLE:
            self.unrepeatable.append(name)
        elif name in libraries.READERS:
            self.unguarded.append(name)
        elif package == "numpy" and isinstance(getattr(value, "__self__", None), libraries.GENERATORS):
            self._follow(place, places.FIXED_ATTRIBUTE, "__self__")
        self.reflective |= name in libraries.REFLECTION
        self.pure &= package in libraries.PURE_PACKAGES and value is not print

    def _function(self, place: Place) -> None:
        function = place.value
        code, namespace = function.__code__, function.__globals__
        package = package_of(namespace.get("__name__"))
        place.expect(guards.same_function, (code, namespace))
        if origin_of(namespace) is Origin.INSTALLED and place.route is not Route.OUTSIDE:
            self._packages.add(package)
        origin = self._origin(namespace)
        if origin is Origin.STANDARD:
            self._library_call(place)
        if vars(function):
            self._namespace(self._add(place, places.FIXED_ATTRIBUTE, "__dict__"), places.DICT_ITEM)
        if package == "vkinfer" or (origin is Origin.STANDARD and _is_top_level(function)):
            return
        names = names_in(code)
        for number, name in enumerate(code.co_freevars):
            if name != "__class__":
                self._follow(place, places.CELL, number, name, Route.OUTSIDE, name in names.read)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._follow(place, places.ATTRIBUTE, name, f"a default of {function.__name__}")
        self._learn(names, origin)
        if origin is not Origin.STANDARD and (id(code), id(namespace)) not in self._scanned:
            self._scanned.add((id(code), id(namespace)))
            self._globals(names, namespace, origin)

    def _learn(self, names: Names, origin: Origin) -> None:
        self._attributes |= names.attributes
        self._read |= names.read
        self._strings |= names.strings
        self.reflective |= not names.attributes.isdisjoint(["__dict__", "__getattribute__"])
        self.reflective |= not libraries.REFLECTION.isdisjoint(names.globals)
        if "repr" in names.globals:
            self._attributes.add("__repr__")
        self.pure &= origin is not Origin.INSTALLED
        if origin is Origin.PROGRAM:
            self._by_identity |= "id" in names.globals
            for name, following in names.dotted.items():
                self._dotted.setdefault(name, set()).update(following)
            self.unrepeatable += [f"{name}()" for name in sorted(names.called_bare & libraries.SEEDED)]
            self.unguarded += sorted(names.attributes & libraries.READING_METHODS)

    def _globals(self, names: Names, namespace: dict[str, Any], origin: Origin) -> None:
        """Of an installed package only the data is followed, since its code leads on without end."""
        owner = self._fixed(namespace, Route.OUTSIDE, "")
        for name in names.globals:
            value = namespace.get(name, MISSING)
            if origin is Origin.PROGRAM or not (callable(value) or isinstance(value, types.ModuleType)):
                self._follow(owner, places.GLOBAL, name, name, read=name in names.read)
            if origin is Origin.PROGRAM and value is MISSING and callable(getattr(builtins, name, None)):
                self._library_call(Place(-1, getattr(builtins, name), Route.OUTSIDE, name))
        if origin is Origin.PROGRAM and names.imports:
            modules = self._fixed(sys.modules, Route.OUTSIDE, "")
            for name in sorted(names.imports):
                if namespace.get("__package__") or not name.startswith("."):
                    name = importlib.util.resolve_name(name, namespace.get("__package__"))
                    for module in {name, package_of(name)}:
                        self._follow(modules, places.MODULE, module, f"module {module}")


def _is_top_level(function: types.FunctionType) -> bool:
    """A wrapper has its closure, though `functools.wraps` gave it another function's name."""
    return "." not in function.__qualname__ and not function.__closure__


def _values(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(dict.values(mapping))


def _pairs(mapping: Any) -> tuple[Any, ...]:
    return tuple(mapping.items())
