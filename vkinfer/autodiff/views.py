"""Gradients of views and of concatenation."""

from vkinfer import ops
from vkinfer.autodiff.backward import rule
from vkinfer.core.graph import Value
from vkinfer.core.shapes import ceil_div, inverse_order
from vkinfer.ops.creation import Concat, placed, spaced
from vkinfer.ops.views import Broadcast, Reshape, Slice, Transpose, Windows


@rule(Reshape)
def _reshape(op: Reshape, y: Value, g: Value, index: int) -> Value:
    return ops.reshape(g, y.inputs[0].shape)


@rule(Transpose)
def _transpose(op: Transpose, y: Value, g: Value, index: int) -> Value:
    return ops.transpose(g, inverse_order(op.order))


@rule(Broadcast)
def _broadcast(op: Broadcast, y: Value, g: Value, index: int) -> Value:
    return g


@rule(Concat)
def _concat(op: Concat, y: Value, g: Value, index: int) -> Value:
    start = sum(part.shape[op.axis] for part in y.inputs[:index])
    return ops.slice_axis(g, op.axis, start, start + y.inputs[index].shape[op.axis])


@rule(Slice)
def _slice(op: Slice, y: Value, g: Value, index: int) -> Value:
    first = min(op.start, op.start + op.step * (op.count - 1))
    apart = spaced(ops.flip(g, [op.axis]) if op.step < 0 else g, op.axis, abs(op.step))
    return placed(apart, op.axis, first, y.inputs[0].shape[op.axis])


@rule(Windows)
def _windows(op: Windows, y: Value, g: Value, index: int) -> Value:
    laid = overlap_add(ops.move_axis(g, -1, op.axis + 1), op.axis, op.step, op.dilation)
    return placed(laid, op.axis, 0, y.inputs[0].shape[op.axis])


def _merged(x: Value, axis: int) -> Value:
    return ops.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))


def overlap_add(x: Value, axis: int, step: int, dilation: int) -> Value:
    """Place windows `step` apart, and add them where they overlap.

    `axis` indexes the windows, and the next axis the positions within a window. The result may end in surplus zeros.
    """
    extent = (x.shape[axis + 1] - 1) * dilation + 1
    blocks, before, after = ceil_div(extent, step), x.shape[:axis], x.shape[axis + 2 :]
    x = placed(spaced(x, axis + 1, dilation), axis + 1, 0, blocks * step)
    if blocks == 1:
        return _merged(x, axis)
    # Block j of window i belongs at block i + j. Padding the rows, and reshaping them to a length that is one shorter,
    # shifts row i by i blocks.
    x = ops.reshape(x, (*x.shape[: axis + 1], blocks, step, *after))
    if x.shape[axis] > blocks:
        x = ops.move_axis(x, axis, axis + 1)
    rows, length = x.shape[axis], x.shape[axis] + x.shape[axis + 1] - 1
    skewed = ops.slice_axis(_merged(placed(x, axis + 1, 0, length + 1), axis), axis, 0, rows * length)
    return ops.reduce("add", ops.reshape(skewed, (*before, rows, length * step, *after)), [axis])
