"""The tensors that a network owns, and how they are packed into one flat vector.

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
    is_matmul_weight: bool = False
    """The shape is [outputs, inputs, *window], stored as [*window, inputs, outputs], which matmuls load fastest."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> Shape:
        """The order of the variable's axes in memory, outermost first."""
        rank = len(self.shape)
        return (*range(2, rank), 1, 0) if self.is_matmul_weight else tuple(range(rank))

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def view(self, elements: Value) -> Value:
        """View the variable's slice of the packed vector in the variable's shape."""
        return ops.transpose(ops.reshape(elements, self.stored_shape), inverse_order(self.order))


class Packing:
    """The offsets of variables in a flat vector. Odd sizes come last, so that the others stay aligned without gaps."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self.variables = list(variables)
        self._ranges: dict[str, slice] = {}
        self.size = 0
        for variable in sorted(self.variables, key=lambda variable: -math.gcd(variable.size, _ALIGNMENT)):
            self._ranges[variable.name] = slice(self.size, self.size + variable.size)
            self.size += variable.size

    def slices(self, vector: Value) -> dict[str, Value]:
        """Return each variable's slice of the vector, in their order in memory."""
        return {name: ops.slice_axis(vector, 0, span.start, span.stop) for name, span in self._ranges.items()}

    def pack(self, arrays: Mapping[str, Array], dtype: DType) -> Array:
        """Return the flat vector that holds the arrays."""
        vector = np.empty(self.size, dtype)
        for variable in self.variables:
            vector[self._ranges[variable.name]] = arrays[variable.name].transpose(variable.order).reshape(-1)
        return vector

    def unpack(self, vector: Array) -> dict[str, Array]:
        """Return the arrays that a vector holds."""
        stored = {v: vector[self._ranges[v.name]].reshape(v.stored_shape) for v in self.variables}
        return {v.name: array.transpose(inverse_order(v.order)).copy() for v, array in stored.items()}
