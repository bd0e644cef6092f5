"""Folds the scale and the bias that follow an integer matmul into it, and merges quantised Q, K and V projections."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from vkinfer import ops
from vkinfer.compiler.rewrites.dequantized import (
    as_integer_matmul,
    cancel_requantization,
    dequantize_after_take,
    round_trip_rule,
)
from vkinfer.compiler.rewrites.graph import ValueGraph
from vkinfer.compiler.rewrites.projections import MIN_MERGED
from vkinfer.compiler.rewrites.rebuild import RewriteRule
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import same_shape
from vkinfer.core.symbolic import always_equal, upper_bound
from vkinfer.kernels.base.task import Target
from vkinfer.ops.convolution import Conv
from vkinfer.ops.indexing import Take
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.matching import is_map, under_views, viewed
from vkinfer.ops.quantized import QUANTIZED_DTYPES, DynamicQuantize, QuantizedMatMul, QuantizedOperands
from vkinfer.ops.views import Transpose


def has_quantized_values(graph: ValueGraph) -> bool:
    """Tell whether the graph dequantises, or multiplies, 8-bit values anywhere."""
    return any(map(_is_quantized, graph.order))


def fold_quantization(graph: ValueGraph) -> ValueGraph:
    """Move matmuls and convolutions to 8-bit integers, simplify the remaining QDQ pairs, and merge projections."""
    graph = graph.rewritten(_folding_rule)
    graph = graph.rewritten(round_trip_rule(graph.roots, graph.order))
    return graph.rewritten(_projection_rule(graph.order, graph.target))


def _is_quantized(value: Value) -> bool:
    if isinstance(value.op, Take):
        return dequantize_after_take(value) is not None
    return isinstance(value.op, QuantizedMatMul) or (
        is_map(value, "cast") and value.inputs[0].dtype in QUANTIZED_DTYPES
    )


def _folding_rule(value: Value, _: Value) -> Value | None:
    if isinstance(value.op, Take):
        return dequantize_after_take(value)
    if isinstance(value.op, (MatMul, Conv)) and (found := as_integer_matmul(value)):
        return _scaled(ops.cast(found[0], FLOAT32), found[1])
    if is_map(value, "cast"):
        return cancel_requantization(value)
    if is_map(value, "add") or is_map(value, "multiply"):
        fold = _biased if is_map(value, "add") else _scaled
        for x, other in (value.inputs, value.inputs[::-1]):
            if same_shape(x.shape, value.shape) and (folded := fold(x, other)) is not None:
                return folded
    return None


def _per_filter(parameter: Value, matmul: Value, views: Sequence[Value]) -> Value | None:
    """Reshape a constant that is applied to `views` of a matmul into a scale or bias for `QuantizedOperands`.

    Return None unless it is a scalar or has one element for each filter.
    """
    if parameter.is_constant and parameter.size == 1:
        return ops.reshape(parameter, ())
    if not parameter.is_constant or not matmul.inputs[2].is_constant:
        return None
    (groups, filters), axis = matmul.shape[-2:], -1
    for view in views:
        if isinstance(view.op, Transpose):
            axis = view.op.order.index(view.rank + axis) - view.rank
        elif axis != -1:
            return None
        if not always_equal(view.shape[axis], groups * filters):
            return None
    fits = parameter.rank >= -axis and parameter.size == parameter.shape[axis] == groups * filters
    return ops.reshape(parameter, (groups, filters)) if fits else None


def _biased(x: Value, bias: Value) -> Value | None:
    """Fold `x + bias`, where `x` is a quantised matmul that has no bias yet."""
    matmul, views = under_views(x)
    if not isinstance(matmul.op, QuantizedMatMul):
        return None
    operands, own = QuantizedOperands(*matmul.inputs), _per_filter(bias, matmul, views)
    if own is None or operands.bias.dtype != INT32 or operands.bias.numpy().any():
        return None
    return viewed(matmul.op.of(operands._replace(bias=own)), views)


def _scaled(x: Value, scale: Value) -> Value | None:
    """Fold `x * scale`, where `x` is a quantised matmul's int32 sums cast to float32.

    If the matmul quantises its input dynamically, `scale` must include that input's scale, which the kernel applies
    itself.
    """
    if not is_map(x, "cast") or x.dtype != FLOAT32:
        return None
    matmul, views = under_views(x.inputs[0])
    if not isinstance(matmul.op, QuantizedMatMul) or matmul.dtype != INT32:
        return None
    operands = QuantizedOperands(*matmul.inputs)
    if operands.x.dtype == FLOAT32:
        if not is_map(scale, "multiply"):
            return None
        dynamic, scale = sorted(scale.inputs, key=lambda operand: operand.is_constant)
        if dynamic.op != DynamicQuantize("scale") or dynamic.inputs[1] is not operands.x_zero:
            return None
    own = _per_filter(scale, matmul, views)
    return None if own is None else viewed(replace(matmul.op, dtype=FLOAT32).of(operands._replace(scale=own)), views)


def _projection_rule(order: Sequence[Value], target: Target) -> RewriteRule:
    """Return a rule that merges matmuls which dynamically quantise the same input."""
    siblings: dict[Hashable, list[Value]] = defaultdict(list)
    for value in order:
        if isinstance(value.op, QuantizedMatMul) and not value.op.window.size:
            x, x_zero, weights, *parameters = value.inputs
            if x.dtype == value.dtype == FLOAT32 and all(part.is_constant for part in (weights, *parameters)):
                siblings[x, x_zero, weights.dtype, parameters[1].dtype].append(value)
    merged_with = {
        matmul: matmuls
        for matmuls in siblings.values()
        if len(matmuls) >= MIN_MERGED
        and sum(2 * x.inputs[2].size + 4 * upper_bound(x.size) for x in matmuls) <= target.traits.max_binding_bytes
        for matmul in matmuls
    }

    def rule(value: Value, old: Value) -> Value | None:
        if old not in merged_with:
            return None
        assert isinstance(value.op, QuantizedMatMul)
        group = merged_with[old]
        members = [QuantizedOperands(*matmul.inputs) for matmul in group]
        joined = [ops.concat(parts, 1) for parts in zip(*((m.weights, *m.per_filter) for m in members), strict=True)]
        start = sum(matmul.shape[-1] for matmul in group[: group.index(old)])
        return ops.slice_axis(
            value.op.of(QuantizedOperands(*value.inputs[:2], *joined)), -1, start, start + value.shape[-1]
        )

    return rule
