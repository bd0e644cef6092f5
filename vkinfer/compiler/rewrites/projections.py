"""Merges products of one operand with several weights, such as attention's Q, K and V, into one product."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from vkinfer import ops
from vkinfer.compiler.rewrites.matching import is_map
from vkinfer.compiler.rewrites.rebuild import RewriteRule
from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.symbolic import upper_bound
from vkinfer.kernels.base.storage import WIDEST_CHUNK
from vkinfer.kernels.base.task import Target
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.packed import PackedMatMul

FEWEST = 3
"""A pair is usually a gate and its values, which gain more from their own epilogues."""
_PRODUCTS = (MatMul, PackedMatMul)


def projection_rule(order: Sequence[Value], target: Target) -> RewriteRule:
    """Return a rule that replaces each such product among `order`, with its bias, by a slice of the merged one."""
    readers: dict[Value, list[Value]] = {}
    siblings: dict[tuple[Value, Hashable], list[Value]] = defaultdict(list)
    for value in order:
        for operand in value.inputs:
            if operand in readers:
                readers[operand].append(value)
        if isinstance(value.op, _PRODUCTS) and value.dtype in SINGLE_OR_LESS:
            x, *weights = value.inputs
            if all(w.is_constant for w in weights) and weights[0].rank == 2 and value.shape[-1] % WIDEST_CHUNK == 0:
                siblings[x, (value.op, *[(scales.dtype, scales.shape[1:]) for scales in weights[1:]])].append(value)
                readers[value] = []

    parts: dict[Value, tuple[Value, list[Value], Value | None, int]] = {}
    for (x, _), products in siblings.items():
        nbytes = sum(
            upper_bound(v.size) * v.dtype.itemsize for product in products for v in (product, product.inputs[1])
        )
        if len(products) < FEWEST or nbytes > target.traits.max_binding_bytes:
            continue
        ends = [_biased(product, readers[product]) for product in products]
        axis = 1 if isinstance(products[0].op, MatMul) else 0
        weights = [ops.concat(alike, axis) for alike in zip(*[p.inputs[1:] for p in products], strict=True)]
        # Only a negative zero leaves every number as it is when added.
        biases = [ops.full(end.shape[-1:], -0.0, x.dtype) if bias is None else bias for end, bias in ends]
        bias = ops.concat(biases, 0) if any(bias is not None for _, bias in ends) else None
        start = 0
        for end, _ in ends:
            parts[end] = products[0], weights, bias, start
            start += end.shape[-1]

    merged: dict[Value, Value] = {}

    def replace(value: Value, old: Value) -> Value | None:
        if old not in parts:
            return None
        first, weights, bias, start = parts[old]
        if first not in merged:
            product = value if isinstance(value.op, _PRODUCTS) else next(o for o in value.inputs if not o.is_constant)
            x = product.inputs[0]
            whole = product.op.of(x, *weights) if isinstance(product.op, PackedMatMul) else ops.matmul(x, *weights)
            merged[first] = whole if bias is None else whole + bias
        return ops.slice_axis(merged[first], -1, start, start + value.shape[-1])

    return replace


def _biased(product: Value, readers: list[Value]) -> tuple[Value, Value | None]:
    """Return the sum of a product and its bias, with that bias, if the product is used for nothing else."""
    if len(readers) == 1 and is_map(readers[0], "add") and readers[0].shape == product.shape:
        for bias in readers[0].inputs:
            if bias.is_constant and bias.shape[-1:] == product.shape[-1:] == (bias.size,):
                return readers[0], ops.reshape(bias, (-1,))
    return product, None
