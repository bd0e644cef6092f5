"""Computes in float32 the sums of squares that a graph spells out in float16, and what is derived from them.

Squares overflow float16 from 256 on, and vanish below 0.0002. So a norm that an exporter wrote out as arithmetic gives
zeros or NaN for inputs that the norm's own operator takes. This covers every spelling, over any axes.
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
    MEAN = auto()
    CENTRED = auto()
    SQUARE = auto()
    VARIANCE = auto()
    """A sum of squares, or a function of such sums and of means."""


def sums_halves(value: Value) -> bool:
    """Tell whether a value is a sum of 16-bit floats. A graph with none has nothing to widen."""
    return isinstance(value.op, Reduce) and value.op.function == "add" and value.inputs[0].dtype in HALVES


def with_wide_statistics(roots: Sequence[Value], order: Sequence[Value]) -> list[Value]:
    """Rewrite the values of `order`, which lists operands first. Return the new roots."""
    new: dict[Value, Value] = {}
    roles: dict[Value, _Role] = {}
    twins: dict[Value, Value] = {}

    def twin(value: Value) -> Value:
        """Return a value in float32. One that has a role has never been rounded."""
        if value not in twins:
            own = new.get(value, value)
            twins[value] = _like(value, Map("cast", FLOAT32), own) if value.dtype in HALVES else own
        return twins[value]

    for old in order:
        inputs = tuple(map(new.get, old.inputs, old.inputs))
        new[old] = old if inputs == old.inputs else old.with_inputs(inputs)
        given = [roles.get(x) for x in old.inputs]
        if sums_halves(old):
            roles[old] = _Role.VARIANCE if given[0] in (_Role.SQUARE, _Role.VARIANCE) else _Role.MEAN
            if roles[old] is _Role.VARIANCE:
                new[old] = old.with_inputs((twin(old.inputs[0]),))
        elif given and given[0] and old.inputs[0].dtype == FLOAT32:
            # A reduction divides its float32 sum by the count, and then rounds.
            if isinstance(old.op, Map) and old.op.function in ("divide", "cast"):
                roles[old] = given[0]
                twins[old] = inputs[0] if old.op.function == "cast" else new[old]
        elif _is_step(old) and (any(given) or _is_square(old)):
            op = replace(old.op, dtype=FLOAT32) if isinstance(old.op, Map) else old.op
            wide = _like(old, op, *map(twin, old.inputs))
            if role := _role(old, given):
                roles[old], twins[old] = role, wide
            if _Role.VARIANCE in given:
                new[old] = _like(old, Map("cast", old.dtype), wide)
    return [new.get(root, root) for root in roots]


def _is_step(value: Value) -> bool:
    """Tell whether a value is a view or an elementwise function of 16-bit floats."""
    if isinstance(value.op, Map):
        return value.dtype in HALVES and value.op.function not in ("cast", "bitcast")
    return value.dtype in HALVES and isinstance(value.op, (Broadcast, Reshape, Transpose))


def _is_square(value: Value) -> bool:
    function = value.op.function if isinstance(value.op, Map) else ""
    return function == "power" or (function == "multiply" and value.inputs[0] is value.inputs[1])


def _role(value: Value, given: Sequence[_Role | None]) -> _Role | None:
    others = {
        role for role, x in zip(given, value.inputs, strict=True) if role or not (x.size == 1 or x.data is not None)
    }
    if others and others <= {_Role.MEAN, _Role.VARIANCE}:
        return _Role.VARIANCE if _Role.VARIANCE in others else _Role.MEAN
    if _is_square(value) or others == {_Role.SQUARE}:
        return _Role.SQUARE
    if isinstance(value.op, Map):
        return _Role.CENTRED if value.op.function == "subtract" and given[1] is _Role.MEAN else None
    return given[0]


def _like(old: Value, op: object, *inputs: Value) -> Value:
    """Return a value with the shape and the origin of `old`."""
    assert isinstance(op, (Map, Broadcast, Reshape, Transpose))
    value = Value(op.dtype if isinstance(op, Map) else FLOAT32, old.shape, op, inputs)
    value.origin = old.origin
    return value
