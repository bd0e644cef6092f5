"""The working state of the search, and the ways to add a source to it."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from vkinfer.tensors.tracing import guards, sources
from vkinfer.tensors.tracing.libraries import Origin, origin_of, package_of
from vkinfer.tensors.tracing.sources import Access, Reachable, Route, Source

IMMUTABLE_TYPE = 1 << 8
"""Py_TPFLAGS_IMMUTABLETYPE, the flag of classes whose attributes cannot change, such as built-in ones."""


class SearchState:
    """The result so far, the sources that still have to be visited, and the names that the code seen so far uses."""

    def __init__(self, last_input_route: Route, every_attribute: bool, max_items: float) -> None:
        self.found = Reachable(reflective=every_attribute)
        self.last_input_route = last_input_route
        self.max_items = max_items
        self.queue: deque[Source] = deque()
        """The sources to visit that are reached through the arguments or through attributes of the function."""
        self.outside_queue: deque[Source] = deque()
        """The sources to visit that are reached through closures and globals."""
        self.seen: dict[int, Source] = {}
        """The first source of each visited object, by the object's id."""
        self.scanned_code: set[tuple[int, int]] = set()
        """The ids of each code object and its globals, once the globals that it names have been followed."""
        self.attribute_names = {"__wrapped__"}
        """The attribute names that the code mentions. They are followed on every object that has them."""
        self.read_names = {"__wrapped__"}
        """The names that the code uses in any other way than `name.append`."""
        self.strings: set[str] = set()
        """The strings in the code and the data, since `getattr` could take any of them as a name."""
        self.dotted: dict[str, set[str]] = {}
        """For each name in the program's own code, the attribute names that follow it after a dot."""
        self.uses_id = False
        """Whether the code mentions `id`, in which case the identity of objects is guarded too."""
        self.classes: dict[type, Source] = {}
        """The classes whose attributes are searched."""
        self.constructed: set[type] = set()
        """The classes that the code could instantiate, whose constructors are therefore followed."""
        self.libraries: dict[tuple[int, str], tuple[Source, set[str]]] = {}
        """Library modules and classes, by id and by the name used for them, with the members followed so far."""
        self.followed_packages: set[str] = set()
        """Installed packages treated as the program's own code, since the call is passed one of their functions."""

    def add_root(self, value: Any, route: Route, name: str) -> Source:
        """Add a source that has no owner."""
        self.found.sources.append(Source(len(self.found.sources), value, route, name))
        return self.found.sources[-1]

    def add(self, owner: Source, access: Access, key: Any, name: str = "", route: Route = Route.ATTRIBUTE) -> Source:
        """Add a source that is read from `owner`, without visiting it. It has at least the route of its owner."""
        value, route = access.read(owner.value, key), max(route, owner.route)
        self.found.sources.append(Source(len(self.found.sources), value, route, name or owner.name, owner, access, key))
        return self.found.sources[-1]

    def follow(
        self, owner: Source, access: Access, key: Any, name: str = "", route: Route = Route.ATTRIBUTE, read: bool = True
    ) -> None:
        """Add a source, and queue it to be visited.

        `read` is false if the code only calls `append` on the value. The items of such a list are not guarded.
        """
        source = self.add(owner, access, key, name, route)
        if not read and type(source.value) is list:
            source.guard(guards.same_type, list)
            self.found.append_only_lists.append((source, len(source.value)))
        else:
            (self.outside_queue if source.route is Route.OUTSIDE else self.queue).append(source)

    def guard_derived(self, owner: Source, function: Callable[[Any], Any]) -> None:
        """Guard the result of `function(owner.value)`, such as a length or the keys of a dictionary."""
        source = self.add(owner, sources.DERIVED, function)
        source.guard(guards.same_value, source.value)
        self.note_strings(source.value)

    def note_strings(self, value: Any) -> None:
        """Remember the strings in a plain value, since they could be used as attribute names."""
        for item in value if type(value) is tuple else [value]:
            if type(item) is str:
                self.strings.add(item)

    def is_first_visit(self, source: Source) -> bool:
        """Say whether the source's object is new to the search, and record which sources are aliases."""
        first = self.seen.setdefault(id(source.value), source)
        if first is not source:
            self.found.aliases.append((source.index, first.index))
        elif source.owner:
            self.found.distinct.append(source.index)
        return first is source

    def origin(self, namespace: dict[str, Any]) -> Origin:
        """Return the origin of the module with these globals, allowing for `followed_packages`."""
        origin = origin_of(namespace)
        return Origin.PROGRAM if package_of(namespace.get("__name__")) in self.followed_packages else origin

    def origin_of_class(self, kind: type) -> Origin:
        """Return the origin of the module that defines a class."""
        if kind.__module__ == "types" and not kind.__flags__ & IMMUTABLE_TYPE:  # Made by `make_dataclass`.
            return Origin.PROGRAM
        return self.origin(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
