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
class CodeNames:
    """The names in a function, and in the functions, classes and comprehensions within it."""

    globals: dict[str, None] = field(default_factory=dict)
    """The global names, as an ordered set: in the order of their first mention."""
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    """The string constants that `getattr` could take as a name."""
    read: set[str] = field(default_factory=set)
    """The globals, free variables and attributes that are used in any other way than `name.append`."""
    dotted: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """For each name, the attribute names that follow it after a dot."""
    called_without_arguments: set[str] = field(default_factory=set)
    """The names that are called without arguments."""
    imports: set[str] = field(default_factory=set)
    """The imported modules. A relative import keeps its leading dots."""


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> CodeNames:
    """Return the names that a code object mentions. The result is cached, so the caller must not change it."""
    names = CodeNames()
    _collect(code, names)
    return names


def _collect(code: CodeType, names: CodeNames) -> None:
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _PADDING]
    for index, (instruction, following) in enumerate(itertools.pairwise(instructions)):
        opname, name = instruction.opname, instruction.argval
        if opname in _GLOBALS or opname in _ATTRIBUTES or opname in _CELLS:
            _note_name(opname, name, following, names)
        elif opname == "IMPORT_NAME":
            names.imports.add("." * instructions[index - 2].argval + name)
        elif opname == "MATCH_CLASS":
            names.attributes.add("__dict__")  # A class pattern reads attributes that no instruction names.
        elif opname == "CONTAINS_OP" or (opname == "COMPARE_OP" and name in ("==", "!=")):
            names.attributes.add("__eq__")
    for constant in _flatten_constants(code.co_consts):
        if isinstance(constant, CodeType):
            _collect(constant, names)
        elif isinstance(constant, str):
            names.strings.update(filter(str.isidentifier, constant.split(".")))


def _note_name(opname: str, name: str, following: dis.Instruction, names: CodeNames) -> None:
    if opname in _GLOBALS:
        names.globals[name] = None
    elif opname in _ATTRIBUTES:
        names.attributes.add(name)
    attribute = following.argval if following.opname in _ATTRIBUTE_LOADS else None
    if attribute is not None:
        names.dotted[name].add(attribute)
    if attribute != "append":
        names.read.add(name)
    if following.opname in _CALLS and following.arg == 0:
        names.called_without_arguments.add(name)


def _flatten_constants(constants: Any) -> Iterator[Any]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _flatten_constants(constant)
        else:
            yield constant
