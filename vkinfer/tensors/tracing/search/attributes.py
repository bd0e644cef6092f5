"""Decides which attributes of instances, classes and modules the search follows."""

import operator
import types
from typing import Any

from vkinfer.tensors.tracing import sources
from vkinfer.tensors.tracing.search.state import IMMUTABLE_TYPE, SearchState
from vkinfer.tensors.tracing.sources import Access, Namespace, Route, Source

_CONSTRUCTORS = frozenset(["__init__", "__new__", "__post_init__"])
_FOLLOWED_ONLY_IF_NAMED = frozenset(
    [
        *_CONSTRUCTORS,
        *("__eq__", "__repr__", "__del__", "__init_subclass__", "__class_getitem__", "__subclasshook__"),
        *("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__annotate_func__", "__replace__"),
    ]
)
"""Special methods that are skipped unless code mentions them. Python calls the others implicitly, as for `a + b`."""


def add_namespace(search: SearchState, owner: Source, access: Access, listed: Source | None = None) -> None:
    """Make the attributes of `owner` candidates to follow. `listed` holds their mapping, if `owner` is not one."""
    listed = listed or owner
    members = dict(listed.value)
    listing = search.add(listed, sources.DERIVED, len)
    search.found.namespaces.append(Namespace(owner, access, {name: name for name in members}, listing, members))


def add_class(search: SearchState, kind: type, route: Route) -> None:
    """Make the attributes of a class and of its bases candidates to follow."""
    for base in kind.__mro__:
        if base not in search.classes and not base.__flags__ & IMMUTABLE_TYPE:
            source = search.classes[base] = search.add_root(base, max(route, Route.ATTRIBUTE), base.__name__)
            add_namespace(search, source, sources.CLASS_ATTRIBUTE, search.add_root(vars(base), route, base.__name__))


def follow_mentioned_attributes(search: SearchState) -> None:
    """Follow the candidate attributes that the code seen so far could use. Each new function may add more."""
    for namespace in search.found.namespaces:
        for name in [name for name in namespace.keys if _should_follow(search, namespace, name)]:
            read = search.found.reflective or name in search.read_names or name in search.strings
            search.follow(namespace.owner, namespace.access, namespace.keys.pop(name), name, read=read)
    for source, done in search.libraries.values():
        # A library has too many members to follow, so take only those that the code writes as `library.member`.
        members = getattr(source.value, "__dict__", {})
        names = search.dotted.get(source.name) or members.keys() & search.attribute_names
        for name in sorted(names - done):
            done.add(name)
            if hasattr(source.value, name):
                search.follow(source, sources.FIXED_ATTRIBUTE, name, name, Route.OUTSIDE)


def _should_follow(search: SearchState, namespace: Namespace, name: Any) -> bool:
    """Say whether the code could use an attribute: by name, as a special method, or through reflection."""
    owner, member = namespace.owner.value, namespace.members.get(name)
    if name in search.attribute_names:
        return True
    if not isinstance(name, str):
        return False
    if name.startswith("__") and name.endswith("__"):
        if not isinstance(owner, type) or not isinstance(member, types.FunctionType | staticmethod):
            return False
        return name not in _FOLLOWED_ONLY_IF_NAMED or (name in _CONSTRUCTORS and owner in search.constructed)
    if not search.found.reflective:
        return False
    if namespace.access is sources.CLASS_ATTRIBUTE and isinstance(member, types.FunctionType):
        # A method's name may be built from a prefix, as in "visit_" + kind.
        return any(name[:end] in search.strings for end in range(2, len(name) + 1))
    return not name.startswith("_abc_")


def guard_attribute_names(search: SearchState) -> None:
    """Guard which attributes exist, so that adding or deleting one that the code could use causes a new trace."""
    names = frozenset(search.attribute_names | search.strings)
    for namespace in search.found.namespaces:
        if listing := namespace.listing:
            listing.key = tuple if search.found.reflective else names.intersection
            listing.value = listing.key(namespace.members)
            listing.guard(operator.eq, listing.value)
