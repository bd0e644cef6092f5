"""Gradients of cumulative sums, products, minima, maxima and log-sum-exps. Most are scans in the reverse direction."""

from vkinfer import ops
from vkinfer.autodiff.backward import rule
from vkinfer.core.graph import Value
from vkinfer.ops.gathering import flat_indices
from vkinfer.ops.scanning import Scan, ScanFunction


@rule(Scan)
def _scan(op: Scan, y: Value, g: Value, index: int) -> Value:
    x, axis = y.inputs[0], op.axis
    labels = y.inputs[1] if len(y.inputs) > 1 else None

    def forwards(function: ScanFunction, terms: Value) -> Value:
        return ops.cumulative(function, terms, axis, labels)

    def backwards(function: ScanFunction, terms: Value) -> Value:
        ascending = None if labels is None else ~ops.flip(labels, [0])
        return ops.flip(ops.cumulative(function, ops.flip(terms, [axis]), axis, ascending), [axis])

    if op.function == "add":
        return backwards("add", g)
    if op.function == "multiply":
        # A zero has a gradient only from the products in which it is the one zero.
        zero = ops.equal(x, 0)
        nonzero = ops.where(zero, 1, x)
        lone = ops.equal(forwards("add", ops.cast(zero, x.dtype)), 1)
        without_it = backwards("add", ops.where(lone, g * forwards("multiply", nonzero), 0))
        return ops.where(zero, without_it, backwards("add", g * y) / nonzero)
    if op.function == "logaddexp":
        # Sum g * exp(x - y) in log space, so that nothing overflows. That takes one sum for each sign of g.
        def total(part: Value) -> Value:
            return ops.exp(x + backwards("logaddexp", ops.where(part > 0, ops.log(part) - y, -float("inf"))))

        return ops.where(ops.equal(x, -float("inf")), 0, total(g) - total(-g))
    extreme_positions = forwards("maximum", ops.where(ops.equal(x, y), ops.positions(x.shape, axis), 0))
    targets = ops.reshape(flat_indices(x.shape, {axis: extreme_positions}, x.shape), (-1,))
    return ops.reshape(ops.scatter(ops.full((x.size,), 0, x.dtype), targets, ops.reshape(g, (-1,)), "add"), x.shape)
