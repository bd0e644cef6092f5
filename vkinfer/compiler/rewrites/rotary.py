"""Recognises the swaps in a rotary embedding that an exporter wrote out, so that the rotation is one kernel.

Each becomes a flipped view times signs, which unlike a Concat can fuse.
"""

from vkinfer import ops
from vkinfer.core.dtypes import is_float
from vkinfer.core.graph import Value
from vkinfer.core.symbolic import always_equal
from vkinfer.kernels.base.registry import pattern_rewrite
from vkinfer.kernels.base.task import Target
from vkinfer.ops.creation import Concat
from vkinfer.ops.matching import is_map
from vkinfer.ops.views import Reshape, Slice


@pattern_rewrite(Concat)
def recognise_rotate_half(value: Value, _: Target) -> Value | None:
    """Rewrite `concat(-second half, first half)`."""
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
    return ops.reshape(_rotated(halves, axis), value.shape)


@pattern_rewrite(Concat)
def recognise_rotate_pairs(value: Value, _: Target) -> Value | None:
    """Rewrite `stack(-odd elements, even elements)` along a new last axis."""
    last = value.rank - 1
    if not (value.op == Concat(last) and is_float(value.dtype) and len(value.inputs) == 2):
        return None
    negated, even = map(_unreshaped, value.inputs)
    if not (is_map(negated, "negative") and all(always_equal(part.shape[last], 1) for part in value.inputs)):
        return None
    odd = _unreshaped(negated.inputs[0])
    if not (_is_every_other(even, 0) and _is_every_other(odd, 1) and odd.inputs[0] is even.inputs[0]):
        return None
    return _rotated(ops.reshape(even.inputs[0], value.shape), last)


def _rotated(pairs: Value, axis: int) -> Value:
    """Turn each (a, b) along `axis` into (-b, a)."""
    signs = ops.reshape(ops.constant([-1, 1], pairs.dtype), (2, *[1] * (pairs.rank - 1 - axis)))
    return ops.flip(pairs, [axis]) * signs


def _unreshaped(value: Value) -> Value:
    while isinstance(value.op, Reshape):
        value = value.inputs[0]
    return value


def _is_every_other(value: Value, start: int) -> bool:
    """Tell whether a value is a slice that has every other element of its operand, from `start` on."""
    op = value.op
    return (
        isinstance(op, Slice)
        and op.axis == value.rank - 1
        and always_equal(op.start, start)
        and (op.step == 2 or always_equal(op.count, 1))
        and always_equal(value.inputs[0].shape[-1], 2 * op.count)
    )


def _is_slice(value: Value, axis: int, start: int, count: int) -> bool:
    op = value.op
    return (
        isinstance(op, Slice)
        and (op.axis, op.step) == (axis, 1)
        and always_equal(op.start, start)
        and always_equal(op.count, count)
    )
