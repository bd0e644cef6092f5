"""Which names a function's code mentions, as read from its bytecode."""

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_ATTRIBUTES = {*_ATTRIBUTE_LOADS, "STORE_ATTR", "DELETE_ATTR"}
_GLOBALS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELLS = {"LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_PADDING = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
_CALLS = {"CALL", "CALL_FUNCTION", "CALL_METHOD"}


@dataclass
class Names:
    """The names in a function, and in the functions, classes and comprehensions within it."""

    globals: dict[str, None] = field(default_factory=dict)
    """In the order of their first mention."""
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    """Constants that `getattr` could take for a name."""
    read: set[str] = field(default_factory=set)
    """The globals, free variables and attributes with any other use than `name.append`."""
    dotted: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each name, those that follow it after a dot."""
    called_bare: set[str] = field(default_factory=set)
    """What is called without arguments."""
    imports: set[str] = field(default_factory=set)
    """Modules, with the leading dots of a relative import."""


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """Return the names that code mentions. The caller must not change them."""
    names = Names()
    _collect(code, names)
    return names


def _collect(code: CodeType, names: Names) -> None:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    for place, (step, following) in enumerate(itertools.pairwise(steps)):
        kind, name = step.opname, step.argval
        if kind in _GLOBALS or kind in _ATTRIBUTES or kind in _CELLS:
            _note(kind, name, following, names)
        elif kind == "IMPORT_NAME":
            names.imports.add("." * steps[place - 2].argval + name)
        elif kind == "MATCH_CLASS":
            names.attributes.add("__dict__")  # A pattern gets at attributes by names that are no operands.
        elif kind == "CONTAINS_OP" or (kind == "COMPARE_OP" and name in ("==", "!=")):
            names.attributes.add("__eq__")
    for constant in _flat(code.co_consts):
        if isinstance(constant, CodeType):
            _collect(constant, names)
        elif isinstance(constant, str):
            names.strings.update(filter(str.isidentifier, constant.split(".")))


def _note(kind: str, name: str, following: dis.Instruction, names: Names) -> None:
    if kind in _GLOBALS:
        names.globals[name] = None
    elif kind in _ATTRIBUTES:
        names.attributes.add(name)
    attribute = following.argval if following.opname in _ATTRIBUTE_LOADS else None
    if attribute is not None:
        names.dotted[name].add(attribute)
    if attribute != "append":
        names.read.add(name)
    if following.opname in _CALLS and following.arg == 0:
        names.called_bare.add(name)


def _flat(constants: Any) -> Iterator[Any]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _flat(constant)
        else:
            yield constant
