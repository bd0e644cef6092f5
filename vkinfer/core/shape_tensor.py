"""Small integer tensors that hold symbolic sizes, and the shape arithmetic on them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkinfer.core.dtypes import INT32, INT64, Array, DType, extremes
from vkinfer.core.elementwise import Map
from vkinfer.core.primitive import Primitive
from vkinfer.core.shapes import Shape, truncating_div
from vkinfer.core.symbolic import NotSymbolicError, lower_bound, upper_bound

SIZE_DTYPES = (INT32, INT64)


@dataclass(frozen=True)
class ShapeTensor(Primitive):
    """A primitive with no operands. Its elements, in row-major order, are ints and symbolic sizes."""

    elements: tuple[int, ...]
    shape: Shape

    @property
    def contents(self) -> Array:
        """The elements, as an array of objects."""
        contents = np.empty(len(self.elements), object)
        for index, element in enumerate(self.elements):
            contents[index] = element
        return contents.reshape(self.shape)

    def reference(self, *arrays: Array) -> Array:
        raise NotSymbolicError("the contents of a tensor depend on a size")


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": truncating_div,
    "remainder": operator.mod,
    "negative": operator.neg,
    "absolute": abs,
    "minimum": min,
    "maximum": max,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda condition, a, b: a if condition else b,
    "copy": lambda x: x,
    "cast": lambda x: x,
}


def fold(op: Primitive, operands: Sequence[Array], dtype: DType) -> list[Any] | None:
    """Return the elements of a primitive's result, or None if only the device can compute them."""
    if op.takes_objects:
        try:
            elements = np.asarray(op.reference(*operands), object).ravel().tolist()
        except NotSymbolicError:  # A size is used as an index.
            return None
    elif isinstance(op, Map) and op.function in _FUNCTIONS and (op.function != "cast" or dtype in SIZE_DTYPES):
        columns = (operand.ravel().tolist() for operand in np.broadcast_arrays(*operands))
        elements = list(map(_FUNCTIONS[op.function], *columns))
    else:
        return None
    low, high = extremes(dtype)
    return elements if all(low <= lower_bound(x) and upper_bound(x) <= high for x in elements) else None
