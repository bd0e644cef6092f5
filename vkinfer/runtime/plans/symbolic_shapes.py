"""Guesses, from the shapes of a few calls, which sizes should be symbolic, and how they depend on each other."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

from vkinfer.core.shapes import Shape
from vkinfer.core.symbolic import ShapeEnv

MIN_SYMBOLIC_SIZE = 2
"""An axis of size 0 or 1 is never symbolic, since it makes a tensor empty or broadcasts."""
GROWTH, MIN_ROOM = 4, 4096
"""A variable's first upper bound is `GROWTH` times its traced value, or `MIN_ROOM` above it if that is more. The tracer
usually lowers the bound to limit memory.
"""


class SymbolicShapes(NamedTuple):
    """The operands' shapes in terms of the variables of a `ShapeEnv`."""

    shape_env: ShapeEnv
    shapes: list[Shape]
    sources: list[tuple[int, int]]
    """For each variable, the operand and the axis from which a call reads its value."""


def infer_symbolic_shapes(calls: Sequence[Sequence[Shape]]) -> SymbolicShapes:
    """Return symbolic shapes that fit all `calls`, of which the last is the one to be traced.

    An axis is taken to be a variable plus a constant, or the sum of two variables, if that holds in every call. For
    example, a decoder's mask is as long as its past and its new tokens together. A wrong guess is safe: it only limits
    the calls that the plan serves.
    """
    axes = [(operand, axis) for operand, shape in enumerate(calls[-1]) for axis in range(len(shape))]
    histories = {(operand, axis): tuple(call[operand][axis] for call in calls) for operand, axis in axes}
    shape_env, sources = ShapeEnv(), []
    variables: dict[Shape, int] = {}
    sizes: dict[Shape, int] = {}
    for position in sorted(axes, key=lambda position: histories[position][-1]):
        history = histories[position]
        if history in sizes:
            continue
        size = history[0] if len(set(history)) == 1 else _from_variables(history, variables)
        if size is None:
            value = history[-1]
            size = variables[history] = shape_env.variable(
                value, MIN_SYMBOLIC_SIZE, max(GROWTH * value, value + MIN_ROOM)
            )
            sources.append(position)
        sizes[history] = size
    shapes = [tuple(sizes[histories[n, axis]] for axis in range(len(shape))) for n, shape in enumerate(calls[-1])]
    return SymbolicShapes(shape_env, shapes, sources)


def _from_variables(history: Shape, variables: dict[Shape, int]) -> int | None:
    for other, variable in variables.items():
        if len({a - b for a, b in zip(history, other, strict=True)}) == 1:
            return variable + history[0] - other[0]
    for first, second in combinations_with_replacement(variables, 2):
        if all(a == b + c for a, b, c in zip(history, first, second, strict=True)):
            return variables[first] + variables[second]
    return None
