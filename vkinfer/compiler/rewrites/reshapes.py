"""Splits an axis before a transpose rather than after it, where a reshape had only just merged that axis.

PyTorch's multi-head attention merges the batch with the heads, transposes, and splits them again. The merge alone would
need a copy.
"""

from itertools import chain

from vkinfer import ops
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, inverse_order, leading_axes
from vkinfer.kernels.base.registry import pattern_rewrite
from vkinfer.kernels.base.task import Target
from vkinfer.ops.views import Reshape, Transpose


def _parts(coarse: Shape, fine: Shape) -> list[range] | None:
    """Return the axes of `fine` into which each axis of `coarse` is split, or None if the reshape does more."""
    parts, start = [], 0
    for size in coarse:
        if (count := leading_axes(fine[start:], size, least=1)) is None:
            return None
        parts.append(range(start, start + count))
        start += count
    return parts if start == len(fine) else None


@pattern_rewrite(Reshape)
def split_before_transposing(value: Value, _: Target) -> Value | None:
    (moved,) = value.inputs
    if not (isinstance(moved.op, Transpose) and isinstance(moved.inputs[0].op, Reshape)):
        return None
    if value.rank <= moved.rank or (parts := _parts(moved.shape, value.shape)) is None:
        return None
    axes = list(chain.from_iterable(parts[axis] for axis in inverse_order(moved.op.order)))
    return ops.transpose(ops.reshape(moved.inputs[0], [value.shape[axis] for axis in axes]), inverse_order(axes))
