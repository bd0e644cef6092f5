"""Blocks of device memory that a plan uses, and strided views of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from vkinfer.core.dtypes import FLOAT16, DType
from vkinfer.core.shapes import Shape, dense_strides, inverse_order, round_up, same_shape
from vkinfer.core.symbolic import always_equal, divides, hint, is_one, lower_bound, upper_bound

if TYPE_CHECKING:
    from collections.abc import Sequence

    from vkinfer.core.graph import Value

PADDING = 32
"""Storage ends on a multiple of this many bytes, so that a vector load may start at any element."""
WIDEST_CHUNK = 8
"""The most floats that a kernel loads at once. Rows that start on multiples of this suit every kernel."""


def chunk_width(float16: bool) -> int:
    """Return how many elements a tiled kernel loads at once, if it multiplies float16 and if it multiplies float32."""
    return WIDEST_CHUNK if float16 else 4


def runs_backwards(stride: int) -> bool:
    """Tell whether a stride is negative. One that is zero only when a tensor is empty needs no guard."""
    return lower_bound(stride) < 0 and (stride < 0 if hint(stride) > 0 else stride <= 0)


@dataclass(eq=False, slots=True)
class Storage:
    """A block of `size` elements. It has no address: memory is assigned after all launches are known."""

    dtype: DType
    size: int
    constant: Value | None = None
    """The constant whose contents it holds, if any."""
    narrowed: bool = False
    """Whether its float32 values are stored as float16. The precision pass sets this."""
    sensitive: bool = False
    """Whether its float32 values must be stored as float32, even in float16 precision."""

    @property
    def stored_dtype(self) -> DType:
        """The type of the elements in memory."""
        return FLOAT16 if self.narrowed else self.dtype

    @property
    def nbytes(self) -> int:
        """The size in memory, with padding. A symbolic size counts as its upper bound."""
        return round_up(upper_bound(self.size) * self.stored_dtype.itemsize, PADDING)


class View(NamedTuple):
    """A strided view of a storage. Strides and offset count elements. Kernels index it in row-major order."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def dense(storage: Storage, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """View a whole storage, whose axes lie in memory in `order`, outermost first."""
        shape = tuple(shape)
        return View(storage, shape, _strides(shape, None if order is None else tuple(order)))

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether element number `i` of the view is element `i` of the storage, for all of the storage."""
        shape, strides = _merged(self.shape, self.strides)
        return always_equal(self.offset, 0) and same_shape(strides, (1,)) and always_equal(shape[0], self.storage.size)

    @property
    def bounds(self) -> tuple[int, int]:
        """The first element of the storage that the view touches, and one past the last."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs_backwards(stride):
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        return low, high + 1

    @property
    def memory_order(self) -> Shape:
        """The axes from outermost to innermost in memory. Axes of size 1 or stride 0 keep their positions."""
        return _memory_order(self.shape, self.strides)

    def merged(self) -> View:
        """Return the same elements in the same order, with adjacent axes merged where possible. One axis remains."""
        return View(self.storage, *_merged(self.shape, self.strides), self.offset)

    def transposed(self, order: Sequence[int]) -> View:
        """Return the given axes, in that order. Axes that are left out stay at index zero."""
        return View(self.storage, *_transposed(self.shape, self.strides, tuple(order)), self.offset)

    def broadcast(self, shape: Shape) -> View:
        """Repeat the view to fill `shape`."""
        if same_shape(shape, self.shape):
            return self
        return View(self.storage, shape, _broadcast_strides(self.shape, self.strides, shape), self.offset)

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> View:
        """Return `count` elements along `axis`."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(self.storage, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def reshaped(self, shape: Shape) -> View | None:
        """Return the same elements under another shape, or None if no strides describe that."""
        strides = _reshaped(self.shape, self.strides, shape)
        return None if strides is None else View(self.storage, shape, strides, self.offset)

    def has_chunks(self, axis: int, width: int) -> bool:
        """Tell whether the elements along `axis` are consecutive, and every run starts on a multiple of `width`."""
        axis %= len(self.shape)
        steps = zip(self.shape, self.strides, strict=True)
        return (
            always_equal(self.strides[axis], 1)
            and divides(width, self.offset)
            and all(
                other == axis or always_equal(size, 1) or divides(width, stride)
                for other, (size, stride) in enumerate(steps)
            )
        )


def same_layout(a: View, b: View) -> bool:
    """Tell whether two views have the same shape, strides and offset in every call."""
    return same_shape((*a.shape, *a.strides, a.offset), (*b.shape, *b.strides, b.offset))


# A model has thousands of views but few distinct shapes and strides, so the arithmetic on those is cached.
_cached = lru_cache(maxsize=1024)


@_cached
def _strides(shape: Shape, order: Shape | None) -> Shape:
    if order is None:
        return dense_strides(shape)
    strides = dense_strides([shape[axis] for axis in order])
    return tuple(strides[position] for position in inverse_order(order))


@_cached
def _memory_order(shape: Shape, strides: Shape) -> Shape:
    moving = [
        axis for axis, size in enumerate(shape) if not always_equal(size, 1) and not always_equal(strides[axis], 0)
    ]
    order = list(range(len(shape)))
    for position, axis in zip(moving, sorted(moving, key=lambda axis: -(abs(hint(strides[axis])) or 1)), strict=True):
        order[position] = axis
    return tuple(order)


@_cached
def _merged(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape, strides, strict=True):
        if always_equal(size, 1):
            continue
        if sizes and always_equal(steps[-1], size * stride):
            sizes[-1] *= size
            steps[-1] = stride
        else:
            sizes.append(size)
            steps.append(stride)
    return tuple(sizes) or (1,), tuple(steps) or (1,)


@_cached
def _transposed(shape: Shape, strides: Shape, order: Shape) -> tuple[Shape, Shape]:
    return tuple(shape[axis] for axis in order), tuple(strides[axis] for axis in order)


@_cached
def _broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    added = len(target) - len(shape)
    axes = zip(shape, strides, target[added:], strict=True)
    return (0,) * added + tuple(0 if is_one(size) or size != full else stride for size, stride, full in axes)


@_cached
def _reshaped(old_shape: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    runs = list(zip(*_merged(old_shape, old_strides), strict=True))
    strides = [0] * len(shape)
    left, stride = 1, 1
    for axis in reversed(range(len(shape))):
        if not always_equal(shape[axis], 1) and always_equal(left, 1):
            if not runs:
                return None
            left, stride = runs.pop()
        if not divides(shape[axis], left):
            return None
        strides[axis] = stride
        left //= shape[axis]
        stride *= shape[axis]
    return tuple(strides) if always_equal(left, 1) and all(always_equal(size, 1) for size, _ in runs) else None
