"""Matrix products."""

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, is_float
from vkinfer.core.errors import ShapeError
from vkinfer.onnx.lowerings.operands import check_broadcasts, check_least_rank, check_rank, check_shape
from vkinfer.onnx.registry import lowering
from vkinfer.ops import Value


@lowering("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


def scaled(x: Value, factor: float) -> Value:
    """Multiply by an attribute, which may be a fraction even if `x` holds integers."""
    if factor == 1:
        return x
    if is_float(x.dtype):
        return ops.cast(ops.widen(x) * factor, x.dtype)
    if factor == int(factor):
        return x * ops.cast(ops.constant(int(factor)), x.dtype)
    return ops.cast(ops.cast(x, FLOAT32) * factor, x.dtype)


def swap_last_axes(x: Value) -> Value:
    """Transpose each matrix. A vector stays as it is."""
    return ops.move_axis(x, -1, -2) if x.rank > 1 else x


@lowering("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    check_least_rank(a, "A", 1)
    check_rank(b, "B", 2)
    product = scaled(ops.matmul(swap_last_axes(a) if transA else a, swap_last_axes(b) if transB else b), alpha)
    if c is None or beta == 0:
        return product
    check_broadcasts(c, "C", product.shape)
    return product + scaled(c, beta)


@lowering("GroupedMatMul")
def grouped_matmul(x: Value, weights: Value, indices: Value, bias: Value | None = None, *, transB: int = 0) -> Value:
    check_rank(x, "input", 2)
    check_rank(weights, "weights", 3)
    check_rank(indices, "group_indices", 2)
    if indices.shape[0] != x.shape[0]:
        raise ShapeError(f"input has {x.shape[0]} rows, group_indices has {indices.shape[0]}")
    (tokens, depth), groups = x.shape, weights.shape[0]
    width = weights.shape[1 if transB else 2]
    if indices.size <= groups:
        # Few selections, as in decoding: copy out the chosen matrices and leave the others unread.
        chosen = ops.take(weights, indices, checked=True)
        rows = ops.matmul(ops.reshape(x, (tokens, 1, 1, depth)), swap_last_axes(chosen) if transB else chosen)
        result = ops.squeeze(rows, [2])
    else:
        every = ops.matmul(x, swap_last_axes(weights) if transB else weights)
        rows = ops.locate(indices, groups) * tokens + ops.positions(indices.shape, 0)
        result = ops.take(ops.reshape(every, (groups * tokens, width)), rows)
    if bias is None:
        return result
    check_shape(bias, "bias", (groups, width))
    return result + ops.take(bias, indices)
