"""Recognises attention in the products, masks and softmax that exporters write."""

import math

from vkinfer import ops
from vkinfer.compiler.matching import is_map, number, under_views, viewed, without_factor, without_float_casts
from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.core.graph import Value, apply
from vkinfer.core.shapes import Shape, same_shape
from vkinfer.core.sizes import most, varies
from vkinfer.kernels.attention import can_attend
from vkinfer.kernels.decode import can_decode
from vkinfer.kernels.task import Target
from vkinfer.ops.linalg import Attention, FewQueries, MatMul
from vkinfer.ops.reductions import Softmax
from vkinfer.ops.views import Broadcast, Reshape, Transpose

ABSORBING = -1e30
"""Adding a score to a number below this leaves the number, so selecting it and adding it are the same mask."""
FEW_QUERIES = 4


def _plain(value: Value) -> Value:
    """Look through float casts, and through reshapes of the batch axes alone."""
    while True:
        value = without_float_casts(value)
        if not (isinstance(value.op, Reshape) and same_shape(value.inputs[0].shape[-2:], value.shape[-2:])):
            return value
        value = value.inputs[0]


def _product(value: Value) -> tuple[Value, float] | None:
    """Match a matrix product times a number."""
    product, factor = without_factor(_plain(value))
    product = _plain(product)
    return (product, factor) if isinstance(product.op, MatMul) and not product.is_constant else None


def _scores(value: Value, most_masks: int = 3) -> tuple[Value, float, Value | None] | None:
    """Match a scaled product under a few masks, and return it with its scale and the masks' sum."""
    if product := _product(value):
        return *product, None
    options: list[tuple[Value, Value]] = []
    if is_map(value, "add"):
        a, b = value.inputs
        options = [(a, b), (b, a)]
    elif is_map(value, "where"):
        condition, a, b = value.inputs
        if (number(b) or 0) < ABSORBING:
            options = [(a, ops.where(condition, 0, b))]
        elif (number(a) or 0) < ABSORBING:
            options = [(b, ops.where(condition, a, 0))]
    for inner, mask in options:
        found = _scores(inner, most_masks - 1) if most_masks and inner.shape == value.shape else None
        if found is not None:
            return found[0], found[1], mask if found[2] is None else found[2] + mask
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """Take out the numbers that scale an operand, also from under the views that split it into heads."""
    value, factor = without_factor(value)
    inner, views = under_views(value)
    bare, inner_factor = without_factor(inner)
    return (value, factor) if bare is inner else (viewed(bare, views), factor * inner_factor)


def _rebatched(operand: Value, own: Shape, batch: Shape) -> Value:
    matrix = operand.shape[-2:]
    return operand if own == batch else ops.reshape(ops.broadcast_to(operand, own + matrix), batch + matrix)


def _unguarded(weights: Value) -> tuple[Value, bool]:
    """Look through `where(isnan(x), 0, x)`, with which PyTorch's exporters follow the softmax."""
    if is_map(weights, "where"):
        condition, zero, x = weights.inputs
        if is_map(condition, "isnan") and number(zero) == 0 and _plain(condition.inputs[0]) is _plain(x):
            return _plain(x), True
    return weights, False


def _repeated(operand: Value) -> Value | None:
    """Match keys or values whose heads are repeated by a broadcast and a reshape, and return the broadcast."""
    if isinstance(operand.op, Reshape):
        inner = operand.inputs[0]
        if isinstance(inner.op, Broadcast) and same_shape(inner.shape[-2:], operand.shape[-2:]):
            return inner
    return None


def _sharing_heads(operands: list[Value], batch: Shape) -> tuple[list[Value], Shape]:
    """Give the groups of heads that share keys and values an axis, so that those are not copied for each head."""
    q, k, v, *masks = operands
    keys, values = _repeated(k), _repeated(v)
    if keys is None or values is None or not (same_shape(keys.shape[:-2], values.shape[:-2]) and k.shape[:-2] == batch):
        return operands, batch
    grouped = keys.shape[:-2]
    if math.prod(grouped) != math.prod(batch):
        return operands, batch
    q, *masks = (_rebatched(ops.unsqueeze(x, range(max(2 - x.rank, 0))), batch, grouped) for x in (q, *masks))
    return [q, keys, values, *masks], grouped


def recognise_attention(value: Value, target: Target) -> Value | None:
    """Rewrite `softmax(Q K' * scale + mask) V`, where a kernel can take it."""
    if not isinstance(value.op, MatMul) or value.inputs[0].shape[:-1] != value.shape[:-1]:
        return None
    weights, guarded = _unguarded(_plain(value.inputs[0]))
    if not isinstance(weights.op, Softmax) or weights.is_constant:
        return None
    masked = _plain(weights.inputs[0])
    found = _scores(masked)
    if found is None:
        return None
    product, scale, mask = found
    (q, q_scale), (k, k_scale) = (_unscaled(operand) for operand in product.inputs)
    k, v, batch = ops.move_axis(k, -1, -2), value.inputs[1], masked.shape[:-2]
    scale *= q_scale * k_scale
    # A very short sentence keeps the kernel of longer ones, so that it needs no pipeline of its own.
    few = most(value.shape[-2]) <= (FEW_QUERIES if most(k.shape[-2]) > FEW_QUERIES else 1)
    # PyTorch's exporter multiplies a float16 model's queries and keys as they are, and widens the rest.
    mixed = (product.dtype, value.dtype) == (FLOAT16, FLOAT32)
    if (
        (product.dtype != value.dtype and not mixed)
        or not math.isfinite(scale)
        or varies(k.shape[-1])  # The kernels are compiled for their widths.
        or varies(v.shape[-1])
        or not (can_decode if few else can_attend)(k, v, target)
    ):
        return None
    if mixed and is_map(v, "cast") and v.inputs[0].dtype == FLOAT16:
        v = v.inputs[0]
    operands = [_rebatched(q, product.shape[:-2], batch), _rebatched(k, product.shape[:-2], batch)]
    operands.append(_rebatched(v, value.shape[:-2], batch))
    if mask is not None:
        operands.append(mask)
    operands, batch = _sharing_heads(operands, batch)
    operands[:3] = (ops.cast(x, value.dtype) for x in operands[:3])
    op = Attention(scale, guarded)
    if few:
        op = FewQueries(scale, guarded)
        operands[1:3] = (x if (narrow := _before_widening(x)) is None else narrow for x in operands[1:3])
    return ops.reshape(apply(op, operands, value.dtype, batch + value.shape[-2:]), value.shape)


def _before_widening(value: Value) -> Value | None:
    """Return the float16 value that `value` is a float32 copy of, under any views."""
    if value.is_constant:
        return None
    if is_map(value, "cast"):
        return value.inputs[0] if value.inputs[0].dtype == FLOAT16 else None
    inner = _before_widening(value.inputs[0]) if isinstance(value.op, (Reshape, Transpose, Broadcast)) else None
    return None if inner is None else Value(FLOAT16, value.shape, value.op, (inner,))


def _in_float16(value: Value, target: Target, depth: int = 8) -> Value | None:
    """Return `value` rounded to float16, if it is attention over widened operands, under views and zeroed rows."""
    if value.is_constant or not depth:
        return None
    if type(value.op) is Attention:
        q, k, v = map(_before_widening, value.inputs[:3])
        if q is None or k is None or v is None or not can_attend(k, v, target):
            return None
        return Value(FLOAT16, value.shape, value.op, (q, k, v, *value.inputs[3:]))
    if isinstance(value.op, (Reshape, Transpose)):
        inner = _in_float16(value.inputs[0], target, depth - 1)
        return None if inner is None else Value(FLOAT16, value.shape, value.op, (inner,))
    if is_map(value, "where") and value.inputs[2].shape == value.shape and number(value.inputs[1]) == 0:
        inner = _in_float16(value.inputs[2], target, depth - 1)
        return None if inner is None else ops.where(value.inputs[0], 0, inner)
    return None


def narrow_attention(value: Value, target: Target) -> Value | None:
    """Drop the casts around attention that a float16 model computes in float32.

    The kernels sum in float32 anyway, but matrix units round the weights, so this needs float16 precision.
    """
    if target.half and is_map(value, "cast") and value.dtype == FLOAT16 and value.inputs[0].dtype == FLOAT32:
        return _in_float16(value.inputs[0], target)
    return None
