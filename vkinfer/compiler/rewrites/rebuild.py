"""Graph traversals: listing the computed values, common subexpression elimination, and applying a rewrite rule."""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from vkinfer.core.graph import Value, digest
from vkinfer.core.tracing import ORIGIN

RewriteRule: TypeAlias = Callable[[Value, Value], Value | None]
"""Takes a value whose operands are already rewritten, and the original value. Returns a replacement or None."""


def runtime_values(roots: Sequence[Value], known: Container[Value] = ()) -> list[Value]:
    """List the non-constant values that `roots` need, operands first. The search stops at those in `known`."""
    order: list[Value] = []
    seen: set[Value] = set()
    path: list[Value] = []
    remaining = [iter(roots)]
    while True:
        for value in remaining[-1]:
            if not (value.is_constant or value in seen or value in known):
                seen.add(value)
                path.append(value)
                remaining.append(iter(value.inputs))
                break
        else:
            if not path:
                return order
            remaining.pop()
            order.append(path.pop())


def eliminate_duplicates(
    roots: Sequence[Value], given: Mapping[Value, Value] | None = None
) -> tuple[list[Value], list[Value]]:
    """Merge common subexpressions. Return the new roots, and the computed values that they need, operands first.

    Values in `given` are replaced, and what only they depend on is dropped.
    """
    new = dict(given or {})
    seen: dict[Hashable, Value] = {}
    for old in runtime_values(roots, new):
        if old.op is not None:
            value = _with_new_operands(old, new)
            first = seen.setdefault(expression_key(value, value.inputs), value)
            if first is not old:
                new[old] = first
    return [new.get(root, root) for root in roots], list(seen.values())


def expression_key(value: Value, operands: Iterable[Value]) -> Hashable:
    """Return a key that two values share if they apply the same primitive to these same operands."""
    return (value.op, value.dtype, *[x.digest or digest(x) if x.is_constant else x for x in operands])


def is_same_formula(a: Value, b: Value) -> bool:
    """Tell whether two values apply the same primitives to the same operands. One must be a short formula."""
    if a is b or a.is_constant or b.is_constant:
        return a is b or (a.is_constant and b.is_constant and digest(a) == digest(b))
    alike = a.op is not None and (a.op, a.dtype, len(a.inputs)) == (b.op, b.dtype, len(b.inputs))
    return alike and all(map(is_same_formula, a.inputs, b.inputs))


def rewrite(roots: Sequence[Value], order: Sequence[Value], rule: RewriteRule) -> list[Value]:
    """Apply `rule` to each value of `order`, which lists operands first, and return the new roots.

    Values that the rule creates get the origin of the value that they replace.
    """
    new: dict[Value, Value] = {}
    token = ORIGIN.set("")
    try:
        for old in order:
            ORIGIN.set(old.origin)
            value = _with_new_operands(old, new)
            replacement = rule(value, old)
            new[old] = value if replacement is None else replacement
    finally:
        ORIGIN.reset(token)
    return [new.get(root, root) for root in roots]


def _with_new_operands(old: Value, new: Mapping[Value, Value]) -> Value:
    """Return `old` as computed from the replacements of its operands."""
    inputs = tuple(map(new.get, old.inputs, old.inputs))
    return old if inputs == old.inputs else old.with_inputs(inputs)
