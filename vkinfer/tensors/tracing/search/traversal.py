"""The main loop of the search, which visits each source according to the type of its value."""

import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkinfer.tensors.tracing import guards
from vkinfer.tensors.tracing.guards import is_plain
from vkinfer.tensors.tracing.library_calls import LibraryCalls
from vkinfer.tensors.tracing.search.attributes import follow_mentioned_attributes, guard_attribute_names
from vkinfer.tensors.tracing.search.callables import visit_builtin, visit_called_code, visit_class, visit_module
from vkinfer.tensors.tracing.search.objects import visit_array, visit_object
from vkinfer.tensors.tracing.search.state import SearchState
from vkinfer.tensors.tracing.sources import Reachable, Route, Source

MAX_ITEMS = 4096
"""The longest list or dictionary that is guarded. Checking a longer one in each call would take as long as tracing."""
MAX_SOURCES = 50_000
"""The search gives up beyond this many sources, and the call then counts as unguarded."""


def find_reachable(
    roots: Sequence[Any], last_input_route: Route, *, every_attribute: bool = False, max_items: float = math.inf
) -> Reachable:
    """Return everything that a call could read.

    `roots` holds the function, the list of its positional arguments and the dictionary of its keyword arguments.
    Arrays on routes up to `last_input_route` become inputs of the trace, and the others become constants.
    `every_attribute` also follows the attributes that no code mentions. A list, tuple or dictionary with more than
    `max_items` items is not searched and counts as unguarded, unless it is an argument.
    """
    search = SearchState(last_input_route, every_attribute, max_items)
    function, arguments, options = roots
    search.queue.append(search.add_root(function, Route.ATTRIBUTE, "the function"))
    for root in (arguments, options):
        search.queue.append(search.add_root(root, Route.ARGUMENT, "an argument"))
    _visit_all(search)
    if search.uses_id:
        for index in search.found.distinct:
            search.guard_derived(search.found.sources[index], id)
    guard_attribute_names(search)
    return search.found


def find_library_state(calls: LibraryCalls) -> Reachable:
    """Return everything that these functions of installed packages could have read, apart from their arguments."""
    search = SearchState(Route.ARGUMENT, False, MAX_ITEMS)
    for code, namespace in calls.items():
        visit_called_code(search, code, namespace)
    _visit_all(search)
    guard_attribute_names(search)
    return search.found


def _visit_all(search: SearchState) -> None:
    """Visit sources until no new one turns up.

    Closures and globals come last, so that an object on both routes is classed as reached through an attribute.
    """
    while search.queue or search.outside_queue:
        if len(search.found.sources) > MAX_SOURCES:
            search.found.unguarded.append((search.queue or search.outside_queue)[0].name)
            break
        while search.queue:
            _visit(search, search.queue.popleft())
        follow_mentioned_attributes(search)
        if not search.queue:
            while search.outside_queue:
                _visit(search, search.outside_queue.popleft())
            follow_mentioned_attributes(search)


def _visit(search: SearchState, source: Source) -> None:
    value, kind = source.value, type(source.value)
    if is_plain(value) or kind is object:
        source.guard(guards.same_value, value)
        search.note_strings(value)
    elif issubclass(kind, np.ndarray):
        visit_array(search, source)
    elif issubclass(kind, type | types.ModuleType):
        source.guard(guards.identity_only, value)
        (visit_class if issubclass(kind, type) else visit_module)(search, source)
    elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
        visit_builtin(search, source)
    elif issubclass(kind, tuple | types.MethodType) or search.is_first_visit(source):
        visit_object(search, source)
