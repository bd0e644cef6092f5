"""Recognises `rotate_half` in a rotary embedding that an exporter wrote out, so that the rotation is one kernel."""

from vkinfer import ops
from vkinfer.core.dtypes import is_float
from vkinfer.core.graph import Value
from vkinfer.core.symbolic import always_equal
from vkinfer.kernels.base.registry import pattern_rewrite
from vkinfer.kernels.base.task import Target
from vkinfer.ops.creation import Concat
from vkinfer.ops.matching import is_map
from vkinfer.ops.views import Slice


@pattern_rewrite(Concat)
def recognise_rotate_half(value: Value, _: Target) -> Value | None:
    """Rewrite `concat(-second half, first half)` as a flipped view times signs, which unlike a Concat can fuse."""
    if not (isinstance(value.op, Concat) and len(value.inputs) == 2 and is_map(value.inputs[0], "negative")):
        return None
    axis, second, first = value.op.axis, value.inputs[0].inputs[0], value.inputs[1]
    half = first.shape[axis]
    if not (is_float(value.dtype) and _is_slice(first, axis, 0, half) and _is_slice(second, axis, half, half)):
        return None
    x = first.inputs[0]
    if second.inputs[0] is not x or not always_equal(x.shape[axis], 2 * half):
        return None
    halves = ops.reshape(x, (*x.shape[:axis], 2, half, *x.shape[axis + 1 :]))
    signs = ops.reshape(ops.constant([-1, 1], x.dtype), (2, *[1] * (x.rank - axis)))
    return ops.reshape(ops.flip(halves, [axis]) * signs, value.shape)


def _is_slice(value: Value, axis: int, start: int, count: int) -> bool:
    op = value.op
    return (
        isinstance(op, Slice)
        and (op.axis, op.step) == (axis, 1)
        and always_equal(op.start, start)
        and always_equal(op.count, count)
    )
