"""Attention for a range of the queries, and attention that is written out as matmuls one range at a time."""

import itertools
import math
from dataclasses import replace

from vkinfer.core.dtypes import FLOAT16
from vkinfer.core.graph import Value
from vkinfer.core.symbolic import is_one
from vkinfer.ops.attention.primitive import Attention
from vkinfer.ops.creation import concat
from vkinfer.ops.views import slice_axis


def has_query_axis(value: Value) -> list[bool]:
    """Tell which operands of an `Attention` have a row for each query."""
    return [True, False, False, *(x.rank >= 2 and not is_one(x.shape[-2]) for x in value.inputs[3:])]


def for_queries(value: Value, start: int, stop: int) -> Value:
    """Return the rows from `start` to `stop` of an `Attention`, as another one."""
    assert isinstance(value.op, Attention)
    pairs = zip(value.inputs, has_query_axis(value), strict=True)
    operands = [slice_axis(x, x.rank - 2, start, stop) if is_sliced else x for x, is_sliced in pairs]
    return value.op.from_query(start).of(operands, value.dtype, value.shape[:-2])


def written_out(value: Value, parts: int = 1) -> Value:
    """Return an `Attention` as matmuls and a softmax for each of `parts` ranges of its queries."""
    op, (q, k, *others), queries = value.op, value.inputs, value.shape[-2]
    assert isinstance(op, Attention)
    if value.dtype == FLOAT16 and 0 < abs(op.scale) < 1:  # The products might not fit float16 before they are scaled.
        root = math.sqrt(abs(op.scale))
        operands = [q * math.copysign(root, op.scale), k * root, *others]
        return written_out(replace(op, scale=1.0).of(operands, value.dtype, value.shape[:-2]), parts)
    if parts == 1:
        return op.steps(value.inputs, value.dtype, differentiable=False).output
    bounds = itertools.pairwise([*(queries // parts * part for part in range(parts)), queries])
    return concat([written_out(for_queries(value, *each)) for each in bounds], value.rank - 2)
