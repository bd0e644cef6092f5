"""Merges products of one operand with several weights, such as attention's Q, K and V, into one product."""

from collections import defaultdict
from collections.abc import Sequence

from vkinfer import ops
from vkinfer.compiler.matching import is_map
from vkinfer.compiler.rewrite import Rule
from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.sizes import most
from vkinfer.kernels.task import Target
from vkinfer.ops.linalg import MatMul

FEWEST = 3
"""A pair is usually a gate and its values, which gain more from their own epilogues."""


def projection_rule(order: Sequence[Value], target: Target) -> Rule:
    """Return a rule that replaces each such product among `order`, with its bias, by a slice of the merged one."""
    readers: dict[Value, list[Value]] = {}
    siblings: dict[Value, list[Value]] = defaultdict(list)
    for value in order:
        for operand in value.inputs:
            if operand in readers:
                readers[operand].append(value)
        if isinstance(value.op, MatMul) and value.dtype in SINGLE_OR_LESS:
            x, weights = value.inputs
            if weights.is_constant and weights.rank == 2 and weights.shape[1] % 8 == 0:
                siblings[x].append(value)
                readers[value] = []

    parts: dict[Value, tuple[Value, Value, Value | None, int]] = {}
    for x, products in siblings.items():
        nbytes = sum(product.inputs[1].size + most(product.size) for product in products) * x.dtype.itemsize
        if len(products) < FEWEST or nbytes > target.traits.max_binding_bytes:
            continue
        ends = [_biased(product, readers[product]) for product in products]
        weights = ops.concat([product.inputs[1] for product in products], 1)
        biases = [ops.full(end.shape[-1:], 0, x.dtype) if bias is None else bias for end, bias in ends]
        bias = ops.concat(biases, 0) if any(bias is not None for _, bias in ends) else None
        start = 0
        for end, _ in ends:
            parts[end] = x, weights, bias, start
            start += end.shape[-1]

    merged: dict[Value, Value] = {}

    def replace(value: Value, old: Value) -> Value | None:
        if old not in parts:
            return None
        x, weights, bias, start = parts[old]
        if x not in merged:
            product = value if isinstance(value.op, MatMul) else next(o for o in value.inputs if not o.is_constant)
            whole = ops.matmul(product.inputs[0], weights)
            merged[x] = whole if bias is None else whole + bias
        return ops.slice_axis(merged[x], -1, start, start + value.shape[-1])

    return replace


def _biased(product: Value, readers: list[Value]) -> tuple[Value, Value | None]:
    """Return the sum of a product and its bias, with that bias, if the product is used for nothing else."""
    if len(readers) == 1 and is_map(readers[0], "add") and readers[0].shape == product.shape:
        for bias in readers[0].inputs:
            if bias.is_constant and bias.shape[-1:] == product.shape[-1:] == (bias.size,):
                return readers[0], ops.reshape(bias, (-1,))
    return product, None
