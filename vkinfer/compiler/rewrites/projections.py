"""Merges matmuls of one input with several weights, such as attention's Q, K and V projections, into one matmul."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from vkinfer import ops
from vkinfer.compiler.rewrites.rebuild import RewriteRule
from vkinfer.core.dtypes import SINGLE_OR_LESS
from vkinfer.core.graph import Value
from vkinfer.core.symbolic import upper_bound
from vkinfer.kernels.base.storage import WIDEST_CHUNK
from vkinfer.kernels.base.task import Target
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.matching import is_map
from vkinfer.ops.packed import PackedMatMul

MIN_MERGED = 3
"""A pair is usually the gate and up projections of an MLP, which gain more from having an epilogue each."""
_MATMULS = (MatMul, PackedMatMul)


def projection_rule(order: Sequence[Value], target: Target) -> RewriteRule:
    """Return a rule that replaces each such matmul in `order`, with its bias, by a slice of the merged matmul."""
    readers: dict[Value, list[Value]] = {}
    siblings: dict[tuple[Value, Hashable], list[Value]] = defaultdict(list)
    for value in order:
        for operand in value.inputs:
            if operand in readers:
                readers[operand].append(value)
        if isinstance(value.op, _MATMULS) and value.dtype in SINGLE_OR_LESS:
            x, *weights = value.inputs
            if all(w.is_constant for w in weights) and weights[0].rank == 2 and value.shape[-1] % WIDEST_CHUNK == 0:
                siblings[x, (value.op, *[(scales.dtype, scales.shape[1:]) for scales in weights[1:]])].append(value)
                readers[value] = []

    parts: dict[Value, tuple[Value, list[Value], Value | None, int]] = {}
    for (x, _), matmuls in siblings.items():
        nbytes = sum(upper_bound(v.size) * v.dtype.itemsize for matmul in matmuls for v in (matmul, matmul.inputs[1]))
        if len(matmuls) < MIN_MERGED or nbytes > target.traits.max_binding_bytes:
            continue
        ends = [_biased(matmul, readers[matmul]) for matmul in matmuls]
        axis = 1 if isinstance(matmuls[0].op, MatMul) else 0
        weights = [ops.concat(alike, axis) for alike in zip(*[p.inputs[1:] for p in matmuls], strict=True)]
        # A missing bias is -0.0, because adding 0.0 would turn a result of -0.0 into 0.0.
        biases = [ops.full(end.shape[-1:], -0.0, x.dtype) if bias is None else bias for end, bias in ends]
        bias = ops.concat(biases, 0) if any(bias is not None for _, bias in ends) else None
        start = 0
        for end, _ in ends:
            parts[end] = matmuls[0], weights, bias, start
            start += end.shape[-1]

    merged: dict[Value, Value] = {}

    def replace(value: Value, old: Value) -> Value | None:
        if old not in parts:
            return None
        first, weights, bias, start = parts[old]
        if first not in merged:
            matmul = value if isinstance(value.op, _MATMULS) else next(o for o in value.inputs if not o.is_constant)
            x = matmul.inputs[0]
            whole = matmul.op.of(x, *weights) if isinstance(matmul.op, PackedMatMul) else ops.matmul(x, *weights)
            merged[first] = whole if bias is None else whole + bias
        return ops.slice_axis(merged[first], -1, start, start + value.shape[-1])

    return replace


def _biased(matmul: Value, readers: list[Value]) -> tuple[Value, Value | None]:
    """Return `matmul + bias` and the bias, if that sum is the matmul's only reader. Otherwise return it and None."""
    if len(readers) == 1 and is_map(readers[0], "add") and readers[0].shape == matmul.shape:
        for bias in readers[0].inputs:
            if bias.is_constant and bias.shape[-1:] == matmul.shape[-1:] == (bias.size,):
                return readers[0], ops.reshape(bias, (-1,))
    return matmul, None
