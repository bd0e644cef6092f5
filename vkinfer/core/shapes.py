"""Arithmetic on shapes and axes."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from vkinfer.core.errors import ShapeError, UnsupportedError
from vkinfer.core.symbolic import always_equal, as_symint, if_negative, is_symbolic, traced_value

Shape: TypeAlias = tuple[int, ...]

MAX_ELEMENTS = 2**31 - 1
"""Shaders number elements with 31 bits."""


def check_size(shape: Sequence[int]) -> None:
    """Raise if a shape has too many elements. Call it before allocating a table whose length comes from a model."""
    if math.prod(size if is_symbolic(size) else size or 1 for size in shape) > MAX_ELEMENTS:
        raise UnsupportedError(f"shape {list(shape)} is past the limit of {MAX_ELEMENTS} elements")


def needs_elements(made: int, source: int) -> bool:
    """Tell whether `made` elements are wanted from a `source` that has none. No valid call fails the guard."""
    return made > source * max(MAX_ELEMENTS, traced_value(made))


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)


def truncating_div(a: int, b: int) -> int:
    """Divide, rounding toward zero."""
    if b < 0:
        a, b = -a, -b
    return if_negative(a, ceil_div(a, b), a // b)


def round_up(a: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `a`."""
    return ceil_div(a, multiple) * multiple


def next_power_of_two(a: int) -> int:
    """Return the least power of two that is at least `a`."""
    return 1 << max(a - 1, 0).bit_length()


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """Return `axes` counted from the front, in their given order."""
    return _normalized(tuple(axes), rank)


@lru_cache(maxsize=1024)
def _normalized(given: Shape, rank: int) -> Shape:
    result = tuple(normalize_axis(axis, rank) for axis in given)
    if len(set(result)) != len(result):
        raise ShapeError(f"axes {[int(axis) for axis in given]} name one axis twice")
    return result


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that `shapes` broadcast to, by NumPy's rule."""
    return _broadcast(*map(tuple, shapes))


@lru_cache(maxsize=1024)
def _broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            common = _broadcast_size(result[axis], as_symint(size))
            if common is None:
                raise ShapeError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
            result[axis] = common
    return tuple(result)


def _broadcast_size(a: int, b: int) -> int | None:
    """Return the size that two sizes broadcast to, if any. The only guard added is the equality that it relies on."""
    if always_equal(a, 1) or always_equal(b, 1):
        return b if always_equal(a, 1) else a
    if traced_value(a) == traced_value(b) and a == b:
        return a if is_symbolic(b) else b
    if traced_value(a) == 1 and a == 1:
        return b
    return a if b == 1 else None


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Tell whether two shapes are equal in every call. Unlike `==`, this adds no guard."""
    return len(a) == len(b) and all(map(always_equal, a, b))


def leading_axes(shape: Sequence[int], size: int, least: int = 0) -> int | None:
    """Return the fewest leading axes, from `least` up, that have `size` elements between them in every call."""
    return next((end for end in range(least, len(shape) + 1) if always_equal(math.prod(shape[:end]), size)), None)


def dense_strides(shape: Sequence[int]) -> Shape:
    """Return the strides, in elements, of a row-major array."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def inverse_order(order: Sequence[int]) -> Shape:
    """Return the permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))
