"""Gives each integer product of a quantised model its scale and its bias, and merges those of Q, K and V."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from vkinfer import ops
from vkinfer.compiler.rewrites.dequantized import product_of_codes, round_trip_rule, same_codes, taken_codes
from vkinfer.compiler.rewrites.matching import is_map, under_views, viewed
from vkinfer.compiler.rewrites.projections import FEWEST
from vkinfer.compiler.rewrites.rebuild import RewriteRule, eliminate_duplicates, rewrite
from vkinfer.core.dtypes import FLOAT32, INT32
from vkinfer.core.graph import Value
from vkinfer.core.shapes import same_shape
from vkinfer.core.symbolic import always_equal, upper_bound
from vkinfer.kernels.base.task import Target
from vkinfer.ops.convolution import Conv
from vkinfer.ops.indexing import Take
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.quantized import CODES, DynamicQuantize, QuantizedMatMul, QuantizedOperands
from vkinfer.ops.views import Transpose


def with_quantized_matmuls(roots: list[Value], order: list[Value], target: Target) -> tuple[list[Value], list[Value]]:
    """Rewrite a graph, which is given and returned as `eliminate_duplicates` has it."""
    if not any(map(_is_quantized, order)):
        return roots, order
    roots, order = eliminate_duplicates(rewrite(roots, order, _folding_rule))
    roots, order = eliminate_duplicates(rewrite(roots, order, round_trip_rule(roots, order)))
    return eliminate_duplicates(rewrite(roots, order, _sharing_rule(order, target)))


def _is_quantized(value: Value) -> bool:
    if isinstance(value.op, Take):
        return taken_codes(value) is not None
    return isinstance(value.op, QuantizedMatMul) or (is_map(value, "cast") and value.inputs[0].dtype in CODES)


def _folding_rule(value: Value, _: Value) -> Value | None:
    if isinstance(value.op, Take):
        return taken_codes(value)
    if isinstance(value.op, (MatMul, Conv)) and (found := product_of_codes(value)):
        return _scaled(ops.cast(found[0], FLOAT32), found[1])
    if is_map(value, "cast"):
        return same_codes(value)
    if is_map(value, "add") or is_map(value, "multiply"):
        fold = _biased if is_map(value, "add") else _scaled
        for x, other in (value.inputs, value.inputs[::-1]):
            if same_shape(x.shape, value.shape) and (folded := fold(x, other)) is not None:
                return folded
    return None


def _per_filter(parameter: Value, product: Value, views: Sequence[Value]) -> Value | None:
    """Return a constant that meets a product under `views` as one of its `QuantizedOperands`, if it varies by filter at most."""
    if parameter.is_constant and parameter.size == 1:
        return ops.reshape(parameter, ())
    if not parameter.is_constant or not product.inputs[2].is_constant:
        return None
    (groups, filters), axis = product.shape[-2:], -1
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
    """Fold `x + bias`, where `x` is a product that has none yet."""
    product, views = under_views(x)
    if not isinstance(product.op, QuantizedMatMul):
        return None
    factors, own = QuantizedOperands(*product.inputs), _per_filter(bias, product, views)
    if own is None or factors.bias.dtype != INT32 or factors.bias.numpy().any():
        return None
    return viewed(product.op.of(factors._replace(bias=own)), views)


def _scaled(x: Value, scale: Value) -> Value | None:
    """Fold `x * scale`, where `x` is a product's sums as floats. If it quantises its input, that has a scale too."""
    if not is_map(x, "cast") or x.dtype != FLOAT32:
        return None
    product, views = under_views(x.inputs[0])
    if not isinstance(product.op, QuantizedMatMul) or product.dtype != INT32:
        return None
    factors = QuantizedOperands(*product.inputs)
    if factors.x.dtype == FLOAT32:
        if not is_map(scale, "multiply"):
            return None
        dynamic, scale = sorted(scale.inputs, key=lambda operand: operand.is_constant)
        if dynamic.op != DynamicQuantize("scale") or dynamic.inputs[1] is not factors.x_zero:
            return None
    own = _per_filter(scale, product, views)
    return None if own is None else viewed(replace(product.op, dtype=FLOAT32).of(factors._replace(scale=own)), views)


def _sharing_rule(order: Sequence[Value], target: Target) -> RewriteRule:
    """Return a rule that merges products which quantise one input."""
    siblings: dict[Hashable, list[Value]] = defaultdict(list)
    for value in order:
        if isinstance(value.op, QuantizedMatMul) and not value.op.window.size:
            x, x_zero, weights, *notes = value.inputs
            if x.dtype == value.dtype == FLOAT32 and all(part.is_constant for part in (weights, *notes)):
                siblings[x, x_zero, weights.dtype, notes[1].dtype].append(value)
    families = {
        product: products
        for products in siblings.values()
        if len(products) >= FEWEST
        and sum(2 * x.inputs[2].size + 4 * upper_bound(x.size) for x in products) <= target.traits.max_binding_bytes
        for product in products
    }

    def rule(value: Value, old: Value) -> Value | None:
        if old not in families:
            return None
        assert isinstance(value.op, QuantizedMatMul)
        family = families[old]
        members = [QuantizedOperands(*product.inputs) for product in family]
        joined = [ops.concat(parts, 1) for parts in zip(*((m.weights, *m.notes) for m in members), strict=True)]
        start = sum(product.shape[-1] for product in family[: family.index(old)])
        return ops.slice_axis(
            value.op.of(QuantizedOperands(*value.inputs[:2], *joined)), -1, start, start + value.shape[-1]
        )

    return rule
