"""The building blocks of causal, sliding-window and padding masks."""

import math

from vkinfer import ops
from vkinfer.core.dtypes import DType
from vkinfer.ops import Value


def additive_mask(allowed: Value, dtype: DType, penalty: float = -math.inf) -> Value:
    """Turn a boolean mask into one that is added to the scores: zero where it is true, and `penalty` elsewhere."""
    return ops.where(allowed, ops.constant(0, dtype), penalty)


def relative_positions(queries: int, keys: int, offset: Value | int) -> Value:
    """Return each key's position minus each query's, as [..., queries, keys]. The first query is at `offset`.

    A causal mask allows the keys for which this is at most zero.
    """
    return ops.positions((queries, keys), 1) - (ops.positions((queries, keys), 0) + offset)


def sum_masks(masks: list[Value]) -> Value | None:
    """Add up additive masks. Return None if there are none."""
    return sum(masks[1:], masks[0]) if masks else None
