"""Recognises attention in the matmuls, masks and softmax that exporters write."""

import math
from typing import NamedTuple

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32, DType
from vkinfer.core.graph import Value, apply
from vkinfer.core.shapes import Shape, same_shape
from vkinfer.core.symbolic import is_symbolic, upper_bound
from vkinfer.kernels.attention.decode import can_decode
from vkinfer.kernels.attention.flash import can_attend
from vkinfer.kernels.base.registry import pattern_rewrite
from vkinfer.kernels.base.task import Target
from vkinfer.ops.linalg import Attention, DecodeAttention, MatMul
from vkinfer.ops.matching import is_map, number, under_views, viewed, without_casts, without_factor
from vkinfer.ops.reductions import Softmax
from vkinfer.ops.views import Broadcast, Reshape, Transpose

FEW_QUERIES = 4
"""Attention with at most this many queries uses the decode kernel."""
SCORE_FACTORS, OPERAND_FACTORS = 2.0**16, 2.0**8
"""Limits on the factors, and their reciprocals, that are folded into attention's scale from the scores and from an
operand. A factor beyond these may be what keeps the matmul from overflowing or underflowing, so it is not moved."""


class _Scores(NamedTuple):
    """`where(visible, matmul * scale, fill) + mask`. Any chain of selections and sums can be brought to this form."""

    matmul: Value
    scale: float
    visible: Value | None = None
    fill: float = 0.0
    mask: Value | None = None

    def plus(self, mask: Value) -> "_Scores":
        return self._replace(mask=mask if self.mask is None else self.mask + mask)

    def where(self, condition: Value, other: Value) -> "_Scores":
        visible, fill = condition if self.visible is None else self.visible & condition, number(other)
        if fill is not None and self.mask is None and (self.visible is None or fill == self.fill):
            return self._replace(visible=visible, fill=fill)
        # The hidden scores do not all get the same number. So the fill is zero, and the mask holds their values.
        mask = ops.constant(0, other.dtype) if self.mask is None else self.mask
        if self.visible is not None and self.fill != 0:
            mask = ops.where(self.visible, mask, mask + self.fill)
        return self._replace(visible=visible, fill=0.0, mask=ops.where(condition, mask, other))


def _stripped(value: Value, rounding_to: DType = FLOAT32) -> Value:
    """Skip the casts that `without_casts` skips, and reshapes that change only the batch axes."""
    while True:
        value = without_casts(value, rounding_to)
        if not (isinstance(value.op, Reshape) and same_shape(value.inputs[0].shape[-2:], value.shape[-2:])):
            return value
        value = value.inputs[0]


def _scores(value: Value, max_masks: int = 3) -> _Scores | None:
    """Match a scaled matmul to which at most `max_masks` masks are applied, by addition or by selection."""
    matmul, factor = without_factor(_stripped(value), SCORE_FACTORS)
    matmul = _stripped(matmul)
    if isinstance(matmul.op, MatMul) and not matmul.is_constant:
        return _Scores(matmul, factor)
    if not max_masks or not (is_map(value, "add") or is_map(value, "where")):
        return None
    *conditions, a, b = value.inputs
    for inner, other in ((a, b), (b, a)):
        found = _scores(inner, max_masks - 1) if inner.shape == value.shape else None
        if found is not None and conditions:
            return found.where(conditions[0] if inner is a else ~conditions[0], other)
        if found is not None:
            return found.plus(other)
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """Return Q or K without its scalar factors, and the product of those, which may lie under reshapes of heads."""
    value, factor = without_factor(value, OPERAND_FACTORS)
    inner, views = under_views(value)
    bare, inner_factor = without_factor(inner, OPERAND_FACTORS / max(abs(factor), 1 / abs(factor)))
    return (value, factor) if bare is inner else (viewed(bare, views), factor * inner_factor)


def _rebatched(operand: Value, own: Shape, batch: Shape) -> Value:
    """Broadcast an operand's batch axes to `own`, and reshape them to `batch`."""
    matrix = operand.shape[-2:]
    return operand if own == batch else ops.reshape(ops.broadcast_to(operand, own + matrix), batch + matrix)


def _unguarded(weights: Value, dtype: DType) -> tuple[Value, bool]:
    """Skip the `where(isnan(x), 0, x)` that PyTorch's exporters put after the softmax, and tell if there was one."""
    if is_map(weights, "where"):
        condition, zero, x = weights.inputs
        tests_each = is_map(condition, "isnan") and same_shape(condition.shape, x.shape)
        if tests_each and number(zero) == 0 and _stripped(condition.inputs[0], dtype) is _stripped(x, dtype):
            return _stripped(x, dtype), True
    return weights, False


def _unreshaped(value: Value) -> Value:
    while isinstance(value.op, Reshape):
        value = value.inputs[0]
    return value


def _before_zeroing(v: Value, visible: Value | None) -> Value | None:
    """Match a V whose rows are zeroed exactly where a single query's keys are not `visible`. Return the original V."""
    if visible is None or visible.rank < 2 or not is_map(v, "where"):
        return None
    condition, unzeroed, zero = v.inputs
    as_column = same_shape(condition.shape, (*visible.shape[:-2], visible.shape[-1], 1))
    matches = as_column and _unreshaped(condition) is _unreshaped(visible) and number(zero) == 0
    return unzeroed if matches and same_shape(unzeroed.shape, v.shape) else None


def _repeated(operand: Value) -> Value | None:
    """Match keys or values whose heads are repeated by a broadcast and a reshape, and return the broadcast."""
    if isinstance(operand.op, Reshape):
        inner = operand.inputs[0]
        if isinstance(inner.op, Broadcast) and same_shape(inner.shape[-2:], operand.shape[-2:]):
            return inner
    return None


def _sharing_heads(operands: list[Value], batch: Shape) -> tuple[list[Value], Shape]:
    """For grouped-query attention, give each group of heads its own axis, so that K and V are not copied per head."""
    q, k, v, *masks = operands
    keys, values = _repeated(k), _repeated(v)
    if keys is None or values is None or not (same_shape(keys.shape[:-2], values.shape[:-2]) and k.shape[:-2] == batch):
        return operands, batch
    grouped = keys.shape[:-2]
    if math.prod(grouped) != math.prod(batch):
        return operands, batch
    q, *masks = (_rebatched(ops.unsqueeze(x, range(max(2 - x.rank, 0))), batch, grouped) for x in (q, *masks))
    return [q, keys, values, *masks], grouped


@pattern_rewrite(MatMul)
def recognise_attention(value: Value, target: Target) -> Value | None:
    """Rewrite `softmax(Q K' * scale) V` and its masks as one primitive, if an attention kernel supports it."""
    if value.inputs[0].shape[:-1] != value.shape[:-1]:
        return None
    # The kernels may skip rounding the softmax's result to the matmul's dtype, but no other rounding.
    weights, guarded = _unguarded(_stripped(value.inputs[0], value.dtype), value.dtype)
    if not isinstance(weights.op, Softmax) or weights.is_constant:
        return None
    masked = _stripped(weights.inputs[0])
    found = _scores(masked)
    if found is None:
        return None
    matmul, scale, visible, fill, mask = found
    (q, q_scale), (k, k_scale) = (_unscaled(operand) for operand in matmul.inputs)
    k, v, batch = ops.move_axis(k, -1, -2), value.inputs[1], masked.shape[:-2]
    scale *= q_scale * k_scale
    # A sequence of just a few tokens uses the same kernel as longer ones, so that it needs no pipeline of its own.
    decoding = upper_bound(value.shape[-2]) <= (FEW_QUERIES if upper_bound(k.shape[-2]) > FEW_QUERIES else 1)
    # PyTorch's exporter multiplies a float16 model's queries and keys as they are, and widens the rest.
    mixed = (matmul.dtype, value.dtype) == (FLOAT16, FLOAT32)
    if (
        (matmul.dtype != value.dtype and not mixed)
        or is_symbolic(k.shape[-1])  # The kernels are specialised for the head sizes.
        or is_symbolic(v.shape[-1])
        or not (can_decode if decoding else can_attend)(k, v, target)
    ):
        return None
    unzeroed = _before_zeroing(v, visible) if decoding and same_shape(batch, value.shape[:-2]) else None
    v = v if unzeroed is None else unzeroed
    if mixed and is_map(v, "cast") and v.inputs[0].dtype == FLOAT16:
        v = v.inputs[0]
    operands = [_rebatched(q, matmul.shape[:-2], batch), _rebatched(k, matmul.shape[:-2], batch)]
    operands.append(_rebatched(v, value.shape[:-2], batch))
    operands += [x for x in (mask, visible) if x is not None]
    operands, batch = _sharing_heads(operands, batch)
    operands[:3] = (ops.cast(x, value.dtype) for x in operands[:3])
    op = Attention(scale, guarded, fill)
    if decoding:
        op = DecodeAttention(scale, guarded, fill, skips=unzeroed is not None)
        operands[1:3] = (x if (narrow := _before_widening(x)) is None else narrow for x in operands[1:3])
    return ops.reshape(apply(op, operands, value.dtype, batch + value.shape[-2:]), value.shape)


def _before_widening(value: Value) -> Value | None:
    """Return the float16 value that `value` is a float32 copy of, under any views."""
    if value.is_constant:
        return None
    if is_map(value, "cast"):
        return value.inputs[0] if (value.inputs[0].dtype, value.dtype) == (FLOAT16, FLOAT32) else None
    inner = _before_widening(value.inputs[0]) if isinstance(value.op, (Reshape, Transpose, Broadcast)) else None
    return None if inner is None else Value(FLOAT16, value.shape, value.op, (inner,))


def _in_float16(value: Value, target: Target, max_levels: int = 8) -> Value | None:
    """Return `value` computed in float16, if it is attention on operands that were cast up from float16.

    Up to `max_levels` views, and selections that zero rows, may lie between the attention and `value`.
    """
    if value.is_constant or not max_levels:
        return None
    if type(value.op) is Attention:
        q, k, v = map(_before_widening, value.inputs[:3])
        if q is None or k is None or v is None or not can_attend(k, v, target):
            return None
        return Value(FLOAT16, value.shape, value.op, (q, k, v, *value.inputs[3:]))
    if isinstance(value.op, (Reshape, Transpose)):
        inner = _in_float16(value.inputs[0], target, max_levels - 1)
        return None if inner is None else Value(FLOAT16, value.shape, value.op, (inner,))
    if is_map(value, "where") and value.inputs[2].shape == value.shape and number(value.inputs[1]) == 0:
        inner = _in_float16(value.inputs[2], target, max_levels - 1)
        return None if inner is None else ops.where(value.inputs[0], 0, inner)
    return None


@pattern_rewrite("cast")
def drop_attention_casts(value: Value, target: Target) -> Value | None:
    """Drop the casts around attention that a float16 model computes in float32.

    The kernels sum in float32 anyway. But matrix units round the softmax's result to float16, so this rewrite applies
    only in float16 precision.
    """
    if target.half and value.dtype == FLOAT16 and value.inputs[0].dtype == FLOAT32:
        return _in_float16(value.inputs[0], target)
    return None
