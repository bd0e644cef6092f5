"""Rebuilds a graph through a rule, and merges values that are computed twice."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence

from vkinfer.core.graph import Value, digest
from vkinfer.core.tracing import ORIGIN


def computed(roots: Sequence[Value], known: Container[Value] = ()) -> list[Value]:
    """List the values that `roots` need and that depend on an input, operands first, short of those in `known`."""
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


def rewrite(
    roots: Sequence[Value],
    rule: Callable[[Value, Value], Value | None],
    given: Mapping[Value, Value] | None = None,
    order: Sequence[Value] | None = None,
) -> list[Value]:
    """Offer each computed value to `rule`, and use what it returns in the value's place.

    The rule gets the value with its operands already rewritten, and then the value as it was.
    A caller that has `computed(roots)` at hand may pass it as `order`.
    """
    new = dict(given or {})
    token = ORIGIN.set("")
    try:
        for old in order or computed(roots, new):
            if old.op is None:
                continue
            ORIGIN.set(old.origin)
            inputs = tuple(map(new.get, old.inputs, old.inputs))
            value = old if inputs == old.inputs else Value(old.dtype, old.shape, old.op, inputs)
            better = rule(value, old)
            new[old] = value if better is None else better
    finally:
        ORIGIN.reset(token)
    return [new.get(root, root) for root in roots]


def simplify(
    roots: Sequence[Value],
    given: Mapping[Value, Value] | None = None,
    recognise: Callable[[Value], Value | None] = lambda _: None,
) -> list[Value]:
    """Compute each distinct value once, in the form that `recognise` gives it, if any.

    Values in `given` are replaced, and what they depend on is dropped.
    """
    seen: dict[Hashable, Value] = {}

    def first_of_its_kind(value: Value, _: Value) -> Value:
        key = (value.op, value.dtype, *[x.digest or digest(x) if x.is_constant else x for x in value.inputs])
        first = seen.get(key)
        if first is None:
            better = recognise(value)
            first = seen[key] = value if better is None else better
        return first

    return rewrite(roots, first_of_its_kind, given)
