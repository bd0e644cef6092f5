"""A rewrite that computes a graph's 16-bit sums of squares, and the values derived from them, in float32.

In float16, the square of a number overflows from 256 on, and underflows to zero below 0.0002. A norm that an exporter
decomposed into arithmetic would therefore give zeros or NaN for inputs that the norm's own operator handles. The
rewrite follows the flow of values instead of matching a pattern, so it covers every decomposition, over any axes.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from vkinfer.core.dtypes import FLOAT32, SINGLE_OR_LESS
from vkinfer.core.elementwise import Map
from vkinfer.core.graph import Value
from vkinfer.ops.reductions import Reduce
from vkinfer.ops.views import Broadcast, Reshape, Transpose

HALVES = SINGLE_OR_LESS - {FLOAT32}


class _Role(Enum):
    """The part that a value plays in computing a variance."""

    MEAN = auto()
    CENTRED = auto()
    SQUARE = auto()
    VARIANCE = auto()
    """A sum of squares, or a function of such sums and of means."""


def sums_halves(value: Value) -> bool:
    """Tell whether a value is a sum of 16-bit floats. A graph with none has nothing to widen."""
    return isinstance(value.op, Reduce) and value.op.function == "add" and value.inputs[0].dtype in HALVES


def with_float32_statistics(roots: Sequence[Value], order: Sequence[Value]) -> list[Value]:
    """Rewrite the graph whose values `order` lists in topological order. Return the new roots."""
    new: dict[Value, Value] = {}
    roles: dict[Value, _Role] = {}
    float32_versions: dict[Value, Value] = {}

    def in_float32(value: Value) -> Value:
        """Return the float32 version of a value. If the value has a role, that version was never rounded to 16 bits."""
        if value not in float32_versions:
            own = new.get(value, value)
            float32_versions[value] = _like(value, Map("cast", FLOAT32), own) if value.dtype in HALVES else own
        return float32_versions[value]

    for old in order:
        inputs = tuple(map(new.get, old.inputs, old.inputs))
        new[old] = old if inputs == old.inputs else old.with_inputs(inputs)
        input_roles = [roles.get(x) for x in old.inputs]
        if sums_halves(old):
            roles[old] = _Role.VARIANCE if input_roles[0] in (_Role.SQUARE, _Role.VARIANCE) else _Role.MEAN
            if roles[old] is _Role.VARIANCE:
                new[old] = old.with_inputs((in_float32(old.inputs[0]),))
        elif input_roles and input_roles[0] and old.inputs[0].dtype == FLOAT32:
            # A reduction divides its float32 sum by the count, and then rounds.
            if isinstance(old.op, Map) and old.op.function in ("divide", "cast"):
                roles[old] = input_roles[0]
                float32_versions[old] = inputs[0] if old.op.function == "cast" else new[old]
        elif _is_half_view_or_map(old) and (any(input_roles) or _is_square(old)):
            op = replace(old.op, dtype=FLOAT32) if isinstance(old.op, Map) else old.op
            wide = _like(old, op, *map(in_float32, old.inputs))
            if role := _role(old, input_roles):
                roles[old], float32_versions[old] = role, wide
            if _Role.VARIANCE in input_roles:
                new[old] = _like(old, Map("cast", old.dtype), wide)
    return [new.get(root, root) for root in roots]


def _is_half_view_or_map(value: Value) -> bool:
    """Tell whether a value is a view or an elementwise function of 16-bit floats."""
    if isinstance(value.op, Map):
        return value.dtype in HALVES and value.op.function not in ("cast", "bitcast")
    return value.dtype in HALVES and isinstance(value.op, (Broadcast, Reshape, Transpose))


def _is_square(value: Value) -> bool:
    function = value.op.function if isinstance(value.op, Map) else ""
    return function == "power" or (function == "multiply" and value.inputs[0] is value.inputs[1])


def _role(value: Value, input_roles: Sequence[_Role | None]) -> _Role | None:
    others = {
        role
        for role, x in zip(input_roles, value.inputs, strict=True)
        if role or not (x.size == 1 or x.data is not None)
    }
    if others and others <= {_Role.MEAN, _Role.VARIANCE}:
        return _Role.VARIANCE if _Role.VARIANCE in others else _Role.MEAN
    if _is_square(value) or others == {_Role.SQUARE}:
        return _Role.SQUARE
    if isinstance(value.op, Map):
        return _Role.CENTRED if value.op.function == "subtract" and input_roles[1] is _Role.MEAN else None
    return input_roles[0]


def _like(old: Value, op: object, *inputs: Value) -> Value:
    """Apply `op` to `inputs`, giving the result the shape and the origin of `old`."""
    assert isinstance(op, (Map, Broadcast, Reshape, Transpose))
    value = Value(op.dtype if isinstance(op, Map) else FLOAT32, old.shape, op, inputs)
    value.origin = old.origin
    return value
