"""Guesses, from the shapes of a few calls, which sizes vary and how they depend on each other."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

from vkinfer.core.shapes import Shape
from vkinfer.core.symbolic import ShapeEnv

MIN_SYMBOLIC_SIZE = 2
"""Axes of no element or one are planned for by themselves, since they vanish or broadcast."""
GROWTH, MIN_ROOM = 4, 4096
"""A variable may at first grow so many times, or by so much. Its memory usually sets a lower limit."""


class SymbolicShapes(NamedTuple):
    """The operands' shapes in terms of a family's variables, each of which is read from one operand's axis."""

    shape_env: ShapeEnv
    shapes: list[Shape]
    sources: list[tuple[int, int]]


def infer_symbolic_shapes(calls: Sequence[Sequence[Shape]]) -> SymbolicShapes:
    """Fit all calls, of which the last is the one to be traced. A wrong guess only limits the calls that a plan serves.

    An axis is an earlier one plus a constant, or the sum of two, if it has always been so: as a decoder's mask is as
    long as its past and its new tokens together.
    """
    places = [(operand, axis) for operand, shape in enumerate(calls[-1]) for axis in range(len(shape))]
    histories = {(operand, axis): tuple(call[operand][axis] for call in calls) for operand, axis in places}
    shape_env, sources = ShapeEnv(), []
    variables: dict[Shape, int] = {}
    sizes: dict[Shape, int] = {}
    for place in sorted(places, key=lambda place: histories[place][-1]):
        history = histories[place]
        if history in sizes:
            continue
        size = history[0] if len(set(history)) == 1 else _explained(history, variables)
        if size is None:
            value = history[-1]
            size = variables[history] = shape_env.variable(
                value, MIN_SYMBOLIC_SIZE, max(GROWTH * value, value + MIN_ROOM)
            )
            sources.append(place)
        sizes[history] = size
    shapes = [tuple(sizes[histories[n, axis]] for axis in range(len(shape))) for n, shape in enumerate(calls[-1])]
    return SymbolicShapes(shape_env, shapes, sources)


def _explained(history: Shape, variables: dict[Shape, int]) -> int | None:
    for other, variable in variables.items():
        if len({a - b for a, b in zip(history, other, strict=True)}) == 1:
            return variable + history[0] - other[0]
    for first, second in combinations_with_replacement(variables, 2):
        if all(a == b + c for a, b, c in zip(history, first, second, strict=True)):
            return variables[first] + variables[second]
    return None
