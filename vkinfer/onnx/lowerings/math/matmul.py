"""MatMul, Gemm and GroupedMatMul."""

from vkinfer import ops
from vkinfer.core.dtypes import INT64, UINT64, is_float
from vkinfer.core.errors import ShapeError
from vkinfer.onnx.ir.registry import lowering
from vkinfer.ops import Value
from vkinfer.ops.checks import check_broadcasts, check_min_rank, check_rank, check_shape
from vkinfer.ops.long_integers import scaled_sum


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
        return x * ops.cast(ops.constant(int(factor) % 2**64, UINT64), x.dtype)
    return scaled_sum([(x, factor)])


def swap_last_axes(x: Value) -> Value:
    """Transpose each matrix. A vector stays as it is."""
    return ops.move_axis(x, -1, -2) if x.rank > 1 else x


@lowering("Gemm", since=7)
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
    check_min_rank(a, "A", 1)
    check_rank(b, "B", 2)
    a, b, dtype = swap_last_axes(a) if transA else a, swap_last_axes(b) if transB else b, a.dtype
    fractional = not is_float(dtype) and (alpha % 1 or beta % 1)
    if fractional and dtype.itemsize < INT64.itemsize:  # A @ B may overflow though alpha * A @ B fits.
        a, b = ops.cast(a, INT64), ops.cast(b, INT64)
    terms = [(ops.matmul(a, b), alpha)]
    if c is not None and beta != 0:
        check_broadcasts(c, "C", terms[0][0].shape)
        terms.append((c, beta))
    if fractional:
        return ops.cast(scaled_sum(terms), dtype)
    if alpha != 1 or beta != 1:  # Either term may overflow a narrow float, though their sum does not.
        terms = [(ops.widen(x), factor) for x, factor in terms]
    result, *bias = (scaled(*term) for term in terms)
    return ops.cast(sum(bias, result), dtype)


@lowering("GroupedMatMul")
def grouped_matmul(x: Value, weights: Value, indices: Value, bias: Value | None = None, *, transB: int = 0) -> Value:
    check_rank(x, "input", 2)
    check_rank(weights, "weights", 3)
    check_rank(indices, "group_indices", 2)
    if indices.shape[0] != x.shape[0]:
        raise ShapeError(f"input has {x.shape[0]} rows, group_indices has {indices.shape[0]}")
    (tokens, k), groups = x.shape, weights.shape[0]
    width = weights.shape[1 if transB else 2]
    if indices.size <= groups:
        # Few selections, as in decoding: copy out the chosen matrices and leave the others unread.
        chosen = ops.take(weights, indices, checked=True)
        rows = ops.matmul(ops.reshape(x, (tokens, 1, 1, k)), swap_last_axes(chosen) if transB else chosen)
        result = ops.squeeze(rows, [2])
    else:
        all_groups = ops.matmul(x, swap_last_axes(weights) if transB else weights)
        rows = ops.check_indices(indices, groups) * tokens + ops.positions(indices.shape, 0)
        result = ops.take(ops.reshape(all_groups, (groups * tokens, width)), rows)
    if bias is None:
        return result
    check_shape(bias, "bias", (groups, width))
    return result + ops.take(bias, indices)
