"""Proves that a mask is causal, or that it hides nothing.

It may be a stored triangle or a slice of one, or a comparison of positions, as Trilu gives.
"""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from vkinfer.core.dtypes import BOOL, Array
from vkinfer.core.elementwise import Map
from vkinfer.core.graph import Value
from vkinfer.core.shape_tensor import SIZE_DTYPES, ShapeTensor
from vkinfer.core.shapes import same_shape
from vkinfer.core.symbolic import always_equal, lower_bound, upper_bound
from vkinfer.ops.creation import Iota
from vkinfer.ops.matching import applies
from vkinfer.ops.views import Broadcast, Reshape, Slice

_MAX_DEPTH = 12
_MAX_POSITION = 1 << 24
"""Bounds the constants of a comparison, so that the model's sums of positions cannot overflow."""


class _Triangle(NamedTuple):
    """A matrix that holds `pair[0]` where column - row is at most `diagonal`, and `pair[1]` elsewhere."""

    pair: Array
    diagonal: int | None = None
    """None if both elements of the pair are the same."""


class _Linear(NamedTuple):
    """A matrix of the integers `rows * row + columns * column + offset`."""

    rows: int
    columns: int
    offset: int


_STORED: WeakKeyDictionary[Value, _Triangle | None] = WeakKeyDictionary()
"""What is known of stored matrices, which every layer of a model and every trace would otherwise read again."""


def causal_diagonal(mask: Value, queries: int, keys: int) -> int | None:
    """If a mask hides exactly the scores above one diagonal, return that diagonal.

    A boolean mask hides where it is false. Any other must hold minus infinity there, and zero elsewhere.
    """
    found = _triangle(mask, _MAX_DEPTH) if same_shape(mask.shape[-2:], (queries, keys)) else None
    wanted = [True, False] if mask.dtype == BOOL else [0, -math.inf]
    return found.diagonal if found is not None and found.pair.tolist() == wanted else None


def hides_nothing(mask: Value) -> bool:
    """Tell whether a mask is true everywhere, or zero if it is not boolean. transformers exports such masks."""
    found = _triangle(mask, _MAX_DEPTH)
    return found is not None and found.pair.tolist() == [mask.dtype == BOOL] * 2


def _triangle(value: Value, depth: int) -> _Triangle | None:
    op = value.op
    if value.data is not None:
        if value not in _STORED:
            _STORED[value] = _stored_triangle(value.data)
        return _STORED[value]
    if not depth or not isinstance(op, (Map, Broadcast, Reshape, Slice)):
        return None
    if isinstance(op, Map) and op.function in ("less", "less_equal") and (compared := _comparison(value, depth)):
        return compared
    pairs, diagonal = [], None
    for operand in value.inputs:
        found = _triangle(operand, depth - 1)
        if found is None:
            return None
        pairs.append(found.pair)
        if found.diagonal is not None:
            keeps_matrix = isinstance(op, Slice) or same_shape(operand.shape[-2:], value.shape[-2:])
            if not keeps_matrix or not (diagonal is None or always_equal(diagonal, found.diagonal)):
                return None
            diagonal = found.diagonal
    if isinstance(op, Map):
        with np.errstate(all="ignore"):
            return _Triangle(np.asarray(op.reference(*pairs)).astype(value.dtype), diagonal)
    if isinstance(op, Slice) and diagonal is not None and op.axis >= value.rank - 2:
        shift = op.start if op.axis == value.rank - 2 else -op.start
        return _Triangle(pairs[0], diagonal + shift) if op.step == 1 else None
    return _Triangle(pairs[0], diagonal)


def _stored_triangle(data: Array) -> _Triangle | None:
    if data.size and (data == data.flat[0]).all():
        return _Triangle(data.flat[:1].repeat(2))
    if data.ndim < 2 or not 0 < data.size == data.shape[-2] * data.shape[-1]:
        return None
    matrix = data.reshape(data.shape[-2:])
    below, above = pair = matrix[[-1, 0], [0, -1]]
    diagonal = int((matrix[0] == below).sum()) - 1
    lower = np.tri(len(matrix), matrix.shape[1], diagonal, bool)
    if diagonal < 0 or not np.array_equal(matrix, np.where(lower, below, above)):
        return None
    return _Triangle(pair, diagonal)


def _comparison(value: Value, depth: int) -> _Triangle | None:
    """Match `a < b` or `a <= b` that holds everywhere, or on one side of a diagonal."""
    difference = _combined(value, -1, depth)
    if difference is None:
        return None
    excess = difference.offset + applies(value, "less")  # It holds where rows * row + columns * column + excess <= 0.
    if max(difference.rows, difference.columns, upper_bound(excess)) <= 0:
        return _Triangle(np.array([True, True]))
    if (difference.rows, difference.columns) not in ((-1, 1), (1, -1)):
        return None
    if difference.columns == 1:
        return _Triangle(np.array([True, False]), -excess)
    return _Triangle(np.array([False, True]), excess - 1)


def _combined(value: Value, sign: int, depth: int) -> _Linear | None:
    """Return the first operand of `value` plus `sign` times the second."""
    a, b = (_linear(operand, depth - 1) for operand in value.inputs)
    return None if a is None or b is None else _Linear(*(x + sign * y for x, y in zip(a, b, strict=True)))


def _linear(value: Value, depth: int) -> _Linear | None:
    if not depth or value.dtype not in SIZE_DTYPES:
        return None
    if applies(value, "add") or applies(value, "subtract"):
        return _combined(value, 1 if applies(value, "add") else -1, depth)
    if applies(value, "cast"):
        return _linear(value.inputs[0], depth - 1)
    if always_equal(value.size, 1) and (value.data is not None or isinstance(value.op, ShapeTensor)):
        start = value.numpy().item()
        return _Linear(0, 0, start) if max(-lower_bound(start), upper_bound(start)) <= _MAX_POSITION else None
    start = _count_from(value, depth)
    if start is None:
        return None
    if always_equal(value.size, value.shape[-1]):
        return _Linear(0, 1, start)
    return _Linear(1, 0, start) if always_equal(value.size, value.shape[-2]) else None


def _count_from(value: Value, depth: int) -> int | None:
    """Match consecutive integers, in row-major order, and return the first."""
    if isinstance(value.op, Iota):
        return 0
    if isinstance(value.op, Reshape):
        (source,) = value.inputs
        found = _linear(source, depth - 1) if source.rank == 1 else None
        return found.offset if found is not None and found.columns == 1 else None
    if value.data is None or value.size not in value.shape[-2:] or not value.size:
        return None
    start = int(value.data.flat[0])
    is_count = abs(start) <= _MAX_POSITION and np.array_equal(value.data.ravel(), np.arange(value.size) + start)
    return start if is_count else None
