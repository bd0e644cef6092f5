"""The tensors that a network owns, and how they lie end to end in one vector.

With one vector, an optimiser takes two or three dispatches however many layers there are.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import Array, DType
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, inverse_order

_ALIGNMENT = 8


@dataclass(frozen=True)
class Variable:
    """A parameter or a running statistic, with the name and the shape that PyTorch gives it."""

    name: str
    shape: Shape
    initial: Callable[[np.random.Generator, Shape], Array]
    multiplied: bool = False
    """It is [outputs, inputs, *window], and lies in memory as [*window, inputs, outputs], which products load best."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        """Its axes in memory, outermost first."""
        rank = len(self.shape)
        return (*range(2, rank), 1, 0) if self.multiplied else tuple(range(rank))

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def view(self, run: Value) -> Value:
        """Give its run of the vector its shape."""
        return ops.transpose(ops.reshape(run, self.stored_shape), inverse_order(self.order))


class Packing:
    """The places of variables in a vector. Odd sizes come last, so that the others stay aligned without gaps."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.variables = list(variables)
        self._places: dict[str, slice] = {}
        self.size = 0
        for variable in sorted(self.variables, key=lambda variable: -math.gcd(variable.size, _ALIGNMENT)):
            self._places[variable.name] = slice(self.size, self.size + variable.size)
            self.size += variable.size

    def runs(self, vector: Value) -> dict[str, Value]:
        """Cut a vector into each variable's run, in their order in memory."""
        return {name: ops.slice_axis(vector, 0, place.start, place.stop) for name, place in self._places.items()}

    def pack(self, arrays: Mapping[str, Array], dtype: DType) -> Array:
        """Lay arrays out as the vector."""
        vector = np.empty(self.size, dtype)
        for variable in self.variables:
            vector[self._places[variable.name]] = arrays[variable.name].transpose(variable.order).reshape(-1)
        return vector

    def unpack(self, vector: Array) -> dict[str, Array]:
        """Return the arrays that a vector holds."""
        stored = {v: vector[self._places[v.name]].reshape(v.stored_shape) for v in self.variables}
        return {v.name: array.transpose(inverse_order(v.order)).copy() for v, array in stored.items()}
