"""Constant fills, ranges of positions, concatenation and padding."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import FLOAT32, INT32, INT64, Array, DType
from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import Value, apply, constant, shape_tensor
from vkinfer.core.primitive import Primitive
from vkinfer.core.shapes import check_size, normalize_axis
from vkinfer.core.symbolic import (
    always_equal,
    is_symbolic,
    is_zero,
    sym_max,
    sym_min,
    upper_bound,
)
from vkinfer.ops.pointwise import cast
from vkinfer.ops.views import broadcast_to, narrow, reshape, slice_axis, unsqueeze

_MAX_LISTED = 1 << 16
"""The longest range that `positions` stores as an array. Longer ranges are computed lazily."""
IOTA_DTYPES = (INT32, INT64, FLOAT32)


@dataclass(frozen=True)
class Concat(Primitive):
    """Join the operands along `axis`."""

    axis: int
    takes_objects = True

    def reference(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Append(Concat):
    """An in-place `Concat`: the first operand is at the start of a buffer that has room for the other operands."""


@dataclass(frozen=True)
class RowMajorConcat(Concat):
    """A `Concat` whose result does not follow its operands' layout, so that any reshape of it is a view."""


@dataclass(frozen=True)
class Iota(Primitive):
    """A primitive with no operands: the vector 0, 1, 2... in one of `IOTA_DTYPES`. Its `length` may be symbolic."""

    length: int
    is_symbolic = True

    def reference(self, *arrays: Array) -> Array:
        return np.arange(operator.index(self.length))


def full(shape: Iterable[int], fill: float, dtype: DType) -> Value:
    """Return a constant that repeats one number. It is a broadcast scalar, so it takes no memory."""
    return broadcast_to(constant(fill, dtype), shape)


def size_as(size: int, dtype: DType) -> Value:
    """Return a scalar that holds a size, which may be symbolic."""
    return cast(shape_tensor([size], ()), dtype)


def positions(shape: Sequence[int], axis: int, dtype: DType = INT32) -> Value:
    """Return 0, 1, 2... along `axis`, shaped to broadcast against `shape`."""
    axis = normalize_axis(axis, len(shape))
    sizes = [size if other == axis else 1 for other, size in enumerate(shape)]
    if is_symbolic(shape[axis]):
        counted = apply(Iota(shape[axis]), [], dtype if dtype in IOTA_DTYPES else INT32, [shape[axis]])
        return reshape(cast(counted, dtype), sizes)
    check_size(sizes)
    if shape[axis] <= _MAX_LISTED:
        return constant(np.arange(shape[axis]).astype(dtype).reshape(sizes))
    # The sum of two short tables is computed only when a plan needs it. All size limits have been checked by then,
    # so a model that exceeds one is refused before this memory is allocated.
    starts = constant(np.arange(0, shape[axis], _MAX_LISTED)[:, None], INT32)
    every = reshape(starts + positions([_MAX_LISTED], 0), [-1])
    return reshape(cast(slice_axis(every, 0, 0, shape[axis]), dtype), sizes)


def concat(parts: Sequence[Value], axis: int) -> Value:
    """Join values along an existing axis."""
    if not parts:
        raise ShapeError("there is nothing to concatenate")
    first = parts[0]
    axis = normalize_axis(axis, first.rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if part.dtype != first.dtype:
            raise ShapeError(f"cannot concatenate {first.dtype} and {part.dtype}")
        if part.rank != first.rank or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise ShapeError(f"cannot concatenate {list(first.shape)} and {list(part.shape)} along axis {axis}")
    filled = [part for part in parts if not is_zero(part.shape[axis])] or [first]
    if len(filled) == 1:
        return filled[0]
    return apply(Concat(axis), filled, first.dtype, (*before, sum(part.shape[axis] for part in filled), *after))


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    """Join values along a new axis."""
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: Value | float = 0) -> Value:
    """Add `fill` before and after each axis. A negative width removes elements."""
    for axis, (before, after) in enumerate(widths):
        if always_equal(before, 0) and always_equal(after, 0):
            continue
        filler = reshape(fill, ()) if isinstance(fill, Value) else constant(fill, x.dtype)
        length, size = x.shape[axis], x.shape[axis] + before + after
        if size < 0:
            raise ShapeError(f"pads {before} and {after} remove more than the {length} elements of axis {axis}")
        if upper_bound(before) <= 0 and upper_bound(after) <= 0:
            x = narrow(x, axis, -before, size)
            continue
        start = sym_min(sym_max(-before, 0), length)
        kept = narrow(x, axis, start, sym_max(length + sym_min(after, 0) - start, 0))
        head = sym_min(sym_max(before, 0), size)
        margins = [
            broadcast_to(filler, (*x.shape[:axis], width, *x.shape[axis + 1 :]))
            for width in (head, size - head - kept.shape[axis])
        ]
        x = concat([margins[0], kept, margins[1]], axis)
    return x


def placed(x: Value, axis: int, start: int, length: int) -> Value:
    """Pad or crop `axis` (not negative) to `length`, so that `x` begins at index `start`. The padding is zeros."""
    return pad(x, [(0, 0)] * axis + [(start, length - start - x.shape[axis])])


def spaced(x: Value, axis: int, step: int) -> Value:
    """Insert `step - 1` zeros after each element along `axis`, which must not be negative."""
    followed = placed(unsqueeze(x, [axis + 1]), axis + 1, 0, step)
    return reshape(followed, (*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 1 :]))
