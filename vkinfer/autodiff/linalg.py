"""Gradients of matmul and attention."""

from vkinfer import ops
from vkinfer.autodiff.backward import gradients, rule, watched
from vkinfer.core.dtypes import BOOL
from vkinfer.core.graph import Value
from vkinfer.ops.linalg import Attention, MatMul


def _swapped(x: Value) -> Value:
    return ops.move_axis(x, -1, -2)


@rule(MatMul)
def _matmul(op: MatMul, y: Value, g: Value, index: int) -> Value:
    a, b = y.inputs
    if index == 0:
        return ops.matmul(g, _swapped(b))
    if b.rank == 2:  # Fold the batch into K, which avoids summing one matrix per batch afterwards.
        a, g = (ops.reshape(x, (-1, x.shape[-1])) for x in (a, g))
    return ops.matmul(_swapped(a), g)


@rule(Attention)
def _attention(op: Attention, y: Value, g: Value, index: int) -> Value:
    """Differentiate the unfused formula. The compiler merges the work that the operands' gradients share."""
    copies = [watched(x) for x in y.inputs]
    q, k, v, *masks = copies
    scores = ops.matmul(q, _swapped(k)) * op.scale
    for mask in reversed(masks):
        scores = ops.where(mask, scores, op.fill) if mask.dtype == BOOL else scores + ops.cast(mask, scores.dtype)
    weights = ops.softmax(scores)
    if op.guarded:  # Zeroing only the weights would leave NaN in their gradient.
        hidden = ops.elementwise("isnan", weights)
        weights = ops.where(hidden, 0, ops.softmax(ops.where(hidden, 0, scores)))
    return gradients(ops.cast(ops.matmul(weights, v), y.dtype), [copies[index]], g)[0]
