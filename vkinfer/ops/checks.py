"""Checks of an operand's shape. Each raises a `ShapeError` that calls the operand by `name`."""

from collections.abc import Sequence

from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import Value
from vkinfer.core.shapes import broadcast_shapes


def check_rank(x: Value, name: str, *ranks: int) -> None:
    """Refuse an operand whose rank is none of `ranks`."""
    if x.rank not in ranks:
        raise ShapeError(f"{name} has shape {list(x.shape)}, but must have rank {' or '.join(map(str, ranks))}")


def check_min_rank(x: Value, name: str, min_rank: int) -> None:
    """Refuse an operand with fewer than `min_rank` axes."""
    if x.rank < min_rank:
        raise ShapeError(f"{name} has shape {list(x.shape)}, but must have at least {min_rank} axes")


def check_shape(x: Value, name: str, shape: Sequence[int]) -> None:
    """Refuse an operand of another shape."""
    if x.shape != tuple(shape):
        raise ShapeError(f"{name} has shape {list(x.shape)}, but must have {list(shape)}")


def check_broadcasts(x: Value, name: str, shape: Sequence[int]) -> None:
    """Refuse an operand that does not broadcast to `shape`, or would enlarge it."""
    if x.rank > len(shape) or broadcast_shapes(x.shape, tuple(shape)) != tuple(shape):
        raise ShapeError(f"{name} has shape {list(x.shape)}, which does not broadcast to {list(shape)}")
