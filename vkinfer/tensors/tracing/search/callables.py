"""Visits code: functions, classes and modules. The program's own code is searched, and library code is classified."""

import builtins
import importlib.util
import operator
import sys
import types
from typing import Any

from vkinfer.tensors.tracing import guards, libraries, sources
from vkinfer.tensors.tracing.bytecode import CodeNames, names_in
from vkinfer.tensors.tracing.guards import MISSING
from vkinfer.tensors.tracing.libraries import Origin, origin_of, package_of
from vkinfer.tensors.tracing.search.attributes import add_class, add_namespace
from vkinfer.tensors.tracing.search.state import SearchState
from vkinfer.tensors.tracing.sources import Route, Source


def visit_class(search: SearchState, source: Source) -> None:
    """Visit a class that is used as a value. The code may instantiate it, so its constructors are followed too."""
    kind = source.value
    if search.origin_of_class(kind) is Origin.STANDARD:
        note_library_call(search, source)
        if package_of(kind.__module__) not in libraries.PURE_PACKAGES:
            search.libraries.setdefault((id(kind), source.name), (source, set()))
    else:
        search.constructed.update(kind.__mro__)
        add_class(search, kind, source.route)


def visit_module(search: SearchState, source: Source) -> None:
    """Visit a module. The globals of the program's own modules are searched like attributes."""
    namespace = vars(source.value)
    if search.origin(namespace) is not Origin.PROGRAM:
        search.libraries.setdefault((id(source.value), source.name), (source, set()))
    elif search.seen.setdefault(id(source.value), source) is source:
        owner = search.add_root(namespace, Route.OUTSIDE, source.name)
        add_namespace(search, owner, sources.DICT_ITEM)
        if "__getattr__" in namespace:
            search.follow(owner, sources.DICT_ITEM, "__getattr__")


def visit_builtin(search: SearchState, source: Source) -> None:
    """Visit a function or a bound method that is written in C."""
    value = source.value
    owner = value.__self__
    if owner is None or isinstance(owner, type | types.ModuleType):
        source.guard(guards.same_value, value)
        note_library_call(search, source)
    else:
        source.guard(guards.same_type, type(value))
        search.guard_derived(source, operator.attrgetter("__name__"))
        if value.__name__ == "append":
            search.found.pure = False
        else:
            search.follow(source, sources.FIXED_ATTRIBUTE, "__self__")


def note_library_call(search: SearchState, source: Source) -> None:
    """Record what a function or class of the standard library or NumPy does, since its code is not searched."""
    value = source.value
    if type(value) is types.FunctionType:  # `functools.wraps` may have changed its name and module.
        name, module = value.__code__.co_name, value.__globals__.get("__name__")
    else:
        name, module = getattr(value, "__qualname__", ""), getattr(value, "__module__", None)
    package = package_of(module or type(value).__module__).lstrip("_")
    if name in libraries.UNREPEATABLE:
        search.found.unrepeatable.append(name)
    elif name in libraries.READERS:
        search.found.unguarded.append(name)
    elif package == "numpy" and isinstance(getattr(value, "__self__", None), libraries.GENERATORS):
        search.follow(source, sources.FIXED_ATTRIBUTE, "__self__")
    search.found.reflective |= name in libraries.REFLECTION
    search.found.pure &= package in libraries.PURE_PACKAGES and value is not print


def visit_function(search: SearchState, source: Source) -> None:
    """Visit a Python function, and follow its closure, its defaults and the globals that it mentions."""
    function = source.value
    code, namespace = function.__code__, function.__globals__
    package = package_of(namespace.get("__name__"))
    source.guard(guards.same_function, (code, namespace))
    if origin_of(namespace) is Origin.INSTALLED and source.route is not Route.OUTSIDE:
        search.followed_packages.add(package)
    origin = search.origin(namespace)
    if origin is Origin.STANDARD:
        note_library_call(search, source)
    if vars(function):
        add_namespace(search, search.add(source, sources.FIXED_ATTRIBUTE, "__dict__"), sources.DICT_ITEM)
    if package == "vkinfer" or (origin is Origin.STANDARD and _is_top_level(function)):
        return
    names = names_in(code)
    for index, name in enumerate(code.co_freevars):
        if name != "__class__":
            search.follow(source, sources.CELL, index, name, Route.OUTSIDE, name in names.read)
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            search.follow(source, sources.ATTRIBUTE, name, f"a default of {function.__name__}")
    _note_names(search, names, origin)
    if origin is not Origin.STANDARD and (id(code), id(namespace)) not in search.scanned_code:
        search.scanned_code.add((id(code), id(namespace)))
        _follow_globals(search, names, namespace, origin)


def visit_called_code(search: SearchState, code: types.CodeType, namespace: dict[str, Any]) -> None:
    """Follow all the globals that a function of an installed package mentions, given that the function has run."""
    names = names_in(code)
    _note_names(search, names, Origin.INSTALLED)
    owner = search.add_root(namespace, Route.OUTSIDE, "")
    for name in names.globals:
        search.follow(owner, sources.GLOBAL, name, name, read=name in names.read)


def _note_names(search: SearchState, names: CodeNames, origin: Origin) -> None:
    """Add the names that one function mentions to those of the whole search."""
    search.attribute_names |= names.attributes
    search.read_names |= names.read
    search.strings |= names.strings
    search.found.reflective |= not names.attributes.isdisjoint(["__dict__", "__getattribute__"])
    search.found.reflective |= not libraries.REFLECTION.isdisjoint(names.globals)
    if "repr" in names.globals:
        search.attribute_names.add("__repr__")
    search.found.pure &= origin is not Origin.INSTALLED
    if origin is Origin.PROGRAM:
        search.uses_id |= "id" in names.globals
        for name, following in names.dotted.items():
            search.dotted.setdefault(name, set()).update(following)
        search.found.unrepeatable += [f"{name}()" for name in sorted(names.called_without_arguments & libraries.SEEDED)]
        search.found.unguarded += sorted(names.attributes & libraries.READING_METHODS)


def _follow_globals(search: SearchState, names: CodeNames, namespace: dict[str, Any], origin: Origin) -> None:
    """Follow the globals and the imports that a function mentions.

    In an installed package only data is followed, since following its code would pull in the whole package.
    """
    owner = search.add_root(namespace, Route.OUTSIDE, "")
    for name in names.globals:
        value = namespace.get(name, MISSING)
        if origin is Origin.PROGRAM or not (callable(value) or isinstance(value, types.ModuleType)):
            search.follow(owner, sources.GLOBAL, name, name, read=name in names.read)
        if origin is Origin.PROGRAM and value is MISSING and callable(getattr(builtins, name, None)):
            note_library_call(search, Source(-1, getattr(builtins, name), Route.OUTSIDE, name))
    if origin is Origin.PROGRAM and names.imports:
        modules = search.add_root(sys.modules, Route.OUTSIDE, "")
        for name in sorted(names.imports):
            if namespace.get("__package__") or not name.startswith("."):
                name = importlib.util.resolve_name(name, namespace.get("__package__"))
                for module in {name, package_of(name)}:
                    search.follow(modules, sources.MODULE, module, f"module {module}")


def _is_top_level(function: types.FunctionType) -> bool:
    """Say whether a function is defined at module level.

    The name alone does not tell, since `functools.wraps` renames a wrapper. A wrapper is recognised by its closure.
    """
    return "." not in function.__qualname__ and not function.__closure__
