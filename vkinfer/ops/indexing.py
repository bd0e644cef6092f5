"""Reading elements by index."""

from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import Array, is_integer
from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import Value, apply
from vkinfer.core.measures import Measures
from vkinfer.core.primitive import Primitive
from vkinfer.core.shapes import normalize_axis
from vkinfer.core.sizes import varies
from vkinfer.ops.views import index_axis, reshape, slice_axis


@dataclass(frozen=True)
class Take(Primitive):
    """NumPy's `take`. Negative indices count from the end, and those still out of range are clamped."""

    axis: int
    takes_objects = True

    def reference(self, *arrays: Array) -> Array:
        table, indices = arrays[0], arrays[1].astype(np.int64)
        return np.take(
            table,
            np.where(indices < 0, indices + table.shape[self.axis], indices),
            self.axis,
            mode="clip",
        )


def take(table: Value, indices: Value, axis: int = 0) -> Value:
    """Replace `axis` of the table by the axes of `indices`."""
    axis = normalize_axis(axis, table.rank)
    length = table.shape[axis]
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    if not is_integer(indices.dtype):
        raise ShapeError(f"indices have dtype {indices.dtype}, not an integer type")
    if indices.size and length == 0:
        raise ShapeError("cannot take elements from an empty axis")
    if isinstance(indices.op, Measures) and indices.size == 1:
        return reshape(index_axis(table, axis, indices.op.elements[0]), shape)
    if indices.data is not None and indices.size and varies(length):
        if indices.size == 1:
            return reshape(index_axis(table, axis, indices.data.item()), shape)
        if not -length <= int(indices.data.min()) <= int(indices.data.max()) < length:
            raise ShapeError(f"an index is out of range for an axis of size {length}")
    elif indices.data is not None and indices.size:
        known = indices.data.reshape(-1).astype(np.int64)
        outside = known[(known < -length) | (known >= length)]
        if outside.size:
            raise ShapeError(f"index {outside[0]} is out of range for an axis of size {length}")
        known %= length
        if (np.diff(known) == 1).all():
            return reshape(slice_axis(table, axis, int(known[0]), int(known[-1]) + 1), shape)
    return apply(Take(axis), [table, indices], table.dtype, shape)
