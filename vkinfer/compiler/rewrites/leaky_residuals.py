"""The pass that lets a residual block store only the leaky ReLU of its input, and not the input as well.

In a vocoder's `x + conv(leaky_relu(x))`, x has two readers, so the activation would take a launch of its own. It can be
undone, though. If the sum recovers x from it, it joins the epilogue of the kernel that makes x.
"""

from collections import defaultdict

from vkinfer import ops
from vkinfer.compiler.rewrites.graph import ValueGraph
from vkinfer.compiler.rewrites.rebuild import is_same_formula, rewrite, runtime_values
from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.graph import Value
from vkinfer.ops.convolution import Conv
from vkinfer.ops.matching import is_map, under_views, with_number

MIN_SLOPE = 2.0**-7
"""A gentler slope would take small values below the range of float16."""


def _leaky_operand(value: Value) -> tuple[Value, float] | None:
    """Match a leaky ReLU of a sum, such as a biased convolution or a residual. Return the sum and the slope."""
    scaled = with_number(value.inputs[1], "multiply") if is_map(value, "where") and value.dtype == FLOAT32 else None
    if scaled is None:
        return None
    x, slope = scaled
    matches = is_map(x, "add") and MIN_SLOPE <= slope < 1 and value.inputs[2] is x
    return scaled if matches and is_same_formula(value.inputs[0], x < 0) else None


def has_leaky_inputs(graph: ValueGraph) -> bool:
    """Tell whether any convolution reads a leaky ReLU."""
    return any(isinstance(x.op, Conv) and _leaky_operand(under_views(x.inputs[0])[0]) for x in graph.order)


def recover_leaky_residuals(graph: ValueGraph) -> ValueGraph:
    """Compute x from its leaky ReLU, where a convolution reads that and only sums read x."""
    order = runtime_values(graph.roots)
    readers: dict[Value, set[Value]] = defaultdict(set)
    for value in order:
        for operand in value.inputs:
            readers[operand].add(value)
    activations: dict[Value, tuple[Value, float]] = {}
    for y in [under_views(value.inputs[0])[0] for value in order if isinstance(value.op, Conv)]:
        if leaky := _leaky_operand(y):
            x, slope = leaky
            if x not in set(graph.roots) and all(is_map(reader, "add") for reader in readers[x] - {y, *y.inputs}):
                activations[x] = y, slope
    rewritten: dict[Value, Value] = {}

    def recovered(x: Value, old: Value) -> Value:
        """Each sum gets its own copy of these two ops, which then fuse with it."""
        y, slope = activations.get(old, (old, 1))
        return ops.minimum(rewritten[y], rewritten[y] * (1 / slope)) if y is not old and y in rewritten else x

    def rule(value: Value, old: Value) -> Value:
        if is_map(old, "add") and not activations.keys().isdisjoint(old.inputs):
            value = value.with_inputs(tuple(map(recovered, value.inputs, old.inputs)))
        rewritten[old] = value
        return value

    return graph.with_roots(rewrite(graph.roots, order, rule))
