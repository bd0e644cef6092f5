"""Gradients of reductions and normalisations. Like the forward operations, they compute in the accumulator's dtype."""

from vkinfer import ops
from vkinfer.autodiff.backward import rule
from vkinfer.core.graph import Value
from vkinfer.ops.reductions import Normalize, Reduce, Softmax


@rule(Reduce)
def _reduce(op: Reduce, y: Value, g: Value, index: int) -> Value:
    x = ops.widen(y.inputs[0])
    if op.function == "add":
        return ops.broadcast_to(g, x.shape)

    def count(mask: Value) -> Value:
        return ops.reduce("add", ops.cast(mask, x.dtype), op.axes, keepdims=True)

    if op.function == "multiply":
        zero = ops.equal(x, 0)
        nonzero = ops.where(zero, 1, x)
        lone_zero = ops.where(ops.equal(count(zero), 1), ops.reduce("multiply", nonzero, op.axes, keepdims=True), 0)
        return g * ops.where(zero, lone_zero, y / nonzero)
    is_extreme = ops.equal(x, y)
    return ops.cast(is_extreme, x.dtype) * (g / count(is_extreme))


@rule(Softmax)
def _softmax(op: Softmax, y: Value, g: Value, index: int) -> Value:
    y, g = ops.widen(y), ops.widen(g)
    return y * (g - ops.reduce("add", g * y, [-1], keepdims=True))


@rule(Normalize)
def _normalize(op: Normalize, y: Value, g: Value, index: int) -> Value:
    def mean(rows: Value) -> Value:
        return ops.mean(rows, [-1], keepdims=True)

    x, y, g = ops.widen(y.inputs[0]), ops.widen(y), ops.widen(g)
    across = g - y * mean(g * y)
    if op.center:
        x, across = x - mean(x), across - mean(g)
    return across / ops.sqrt(mean(x * x) + op.epsilon)
