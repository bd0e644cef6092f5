"""Rebuilds a graph through a rule, and merges values that are computed twice."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from vkinfer.core.graph import Value, digest, walk
from vkinfer.core.tracing import ORIGIN


def computed(roots: Sequence[Value]) -> list[Value]:
    """List the values that `roots` need and that depend on an input, operands first."""
    return [value for value in walk(roots, lambda value: value.is_constant) if not value.is_constant]


def rewrite(
    roots: Sequence[Value], rule: Callable[[Value, Value], Value | None], given: Mapping[Value, Value] | None = None
) -> list[Value]:
    """Offer each computed value to `rule`, and use what it returns in the value's place.

    The rule gets the value with its operands already rewritten, and then the value as it was.
    """
    new = dict(given or {})
    for old in walk(roots, lambda value: value.is_constant or value in new):
        if old.is_constant or old.op is None or old in new:
            continue
        token = ORIGIN.set(old.origin)
        try:
            inputs = tuple(new.get(operand, operand) for operand in old.inputs)
            value = old if inputs == old.inputs else Value(old.dtype, old.shape, old.op, inputs)
            better = rule(value, old)
        finally:
            ORIGIN.reset(token)
        new[old] = value if better is None else better
    return [new.get(root, root) for root in roots]


def merge_repeats(roots: Sequence[Value], given: Mapping[Value, Value] | None = None) -> list[Value]:
    """Compute each distinct value once. Values in `given` are replaced, and what they depend on is dropped."""
    seen: dict[Hashable, Value] = {}

    def first_of_its_kind(value: Value, _: Value) -> Value:
        operands = tuple(digest(operand) if operand.is_constant else operand for operand in value.inputs)
        return seen.setdefault((value.op, value.dtype, operands), value)

    return rewrite(roots, first_of_its_kind, given)
