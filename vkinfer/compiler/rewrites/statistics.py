"""The pass that computes in float32 the sums of squares that a model spells out in 16-bit floats."""

from vkinfer.compiler.rewrites.graph import ValueGraph
from vkinfer.compiler.rewrites.rebuild import runtime_values
from vkinfer.ops.statistics import sums_halves, with_float32_statistics


def has_16_bit_sums(graph: ValueGraph) -> bool:
    """Tell whether the graph sums 16-bit floats anywhere."""
    return any(map(sums_halves, graph.order))


def widen_statistics(graph: ValueGraph) -> ValueGraph:
    """Keep such sums from overflowing or vanishing, in the spellings of a norm that no pattern has matched."""
    return graph.with_roots(with_float32_statistics(graph.roots, runtime_values(graph.roots)))
