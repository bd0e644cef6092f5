"""Recognises attention in the matmuls, masks and softmax that exporters write, and fits attention to the kernels."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from vkinfer import ops
from vkinfer.compiler.rewrites.causal_masks import causal_diagonal, hides_nothing
from vkinfer.core.dtypes import FLOAT16, FLOAT32, DType
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, same_shape
from vkinfer.core.symbolic import always_equal
from vkinfer.kernels.attention.selection import for_kernels
from vkinfer.kernels.base.registry import pattern_rewrite
from vkinfer.kernels.base.task import Target
from vkinfer.ops.attention.parts import written_out
from vkinfer.ops.attention.primitive import Attention
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.matching import is_map, number, under_views, viewed, without_casts, without_factor
from vkinfer.ops.reductions import Reduce, Softmax
from vkinfer.ops.views import Broadcast, Reshape

SCORE_FACTORS, OPERAND_FACTORS = 2.0**16, 2.0**8
"""Limits on the factors, and their reciprocals, that are folded into attention's scale from the scores and from an
operand. A factor beyond these may be what keeps the matmul from overflowing or underflowing, so it is not moved."""


class _Scores(NamedTuple):
    """`where(visible, cap(matmul * scale), fill) + mask`. Any chain of selections and sums can take this form."""

    matmul: Value
    scale: float
    softcap: float = 0.0
    visible: Value | None = None
    fill: float = 0.0
    mask: Value | None = None

    def plus(self, mask: Value) -> "_Scores":
        if hides_nothing(mask):
            return self
        return self._replace(mask=mask if self.mask is None else self.mask + mask)

    def where(self, condition: Value, other: Value) -> "_Scores":
        if hides_nothing(condition):
            return self
        visible, fill = condition if self.visible is None else self.visible & condition, number(other)
        if fill is not None and self.mask is None and (self.visible is None or fill == self.fill):
            return self._replace(visible=visible, fill=fill)
        # The hidden scores do not all get the same number. So the fill is zero, and the mask holds their values.
        mask = ops.constant(0, other.dtype) if self.mask is None else self.mask
        if self.visible is not None and self.fill != 0:
            mask = ops.where(self.visible, mask, mask + self.fill)
        return self._replace(visible=visible, fill=0.0, mask=ops.where(condition, mask, other))

    def reshaped(self, old: Shape, new: Shape) -> "_Scores | None":
        """Return the scores under another shape, or None if that would need a larger copy of a constant mask."""
        masks = {}
        for name, mask in (("visible", self.visible), ("mask", self.mask)):
            if mask is None:
                continue
            while mask.rank and always_equal(mask.shape[0], 1):
                mask = ops.reshape(mask, mask.shape[1:])
            if mask.rank and not same_shape(old[-mask.rank :], new[-mask.rank :]):
                if mask.is_constant and not always_equal(mask.size, math.prod(old)):
                    return None
                mask = ops.reshape(ops.broadcast_to(mask, old), new)
            masks[name] = mask
        return self._replace(visible=masks.get("visible"), mask=masks.get("mask"))


def _without_causal_mask(found: _Scores, queries: int, keys: int) -> tuple[_Scores, int | None]:
    """Take out a mask that is provably causal, and return the last diagonal that it leaves visible.

    The keys and values that it hides are then skipped, so a NaN among them spreads to fewer queries than it would.
    """
    mask, visible = found.mask, found.visible if found.fill == -math.inf else None
    if visible is not None and (diagonal := causal_diagonal(visible, queries, keys)) is not None:
        return found._replace(visible=None), diagonal
    if mask is not None:
        sums: list[Sequence[Value]] = [mask.inputs, mask.inputs[::-1]] if is_map(mask, "add") else []
        for term, *rest in [[mask], *sums]:
            if (diagonal := causal_diagonal(term, queries, keys)) is not None:
                return found._replace(mask=rest[0] if rest else None), diagonal
    return found, None


def _stripped(value: Value, rounding_to: DType = FLOAT32) -> Value:
    """Skip the casts that `without_casts` skips, and reshapes that change only the batch axes."""
    while True:
        value = without_casts(value, rounding_to)
        if not (isinstance(value.op, Reshape) and same_shape(value.inputs[0].shape[-2:], value.shape[-2:])):
            return value
        value = value.inputs[0]


def _with_scaled_queries(value: Value) -> tuple[Value, float]:
    """Move a constant factor for each head, as in cosine attention, from a matmul's result to its left operand.

    The largest factor is returned instead, so that the operand cannot overflow.
    """
    for matmul, factors in (value.inputs, value.inputs[::-1]) if is_map(value, "multiply") else ():
        by_head = factors.is_constant and factors.size and factors.shape[-2:] == (1, 1)
        if by_head and isinstance(matmul.op, MatMul) and same_shape(matmul.shape, value.shape):
            sizes = np.abs(factors.numpy())
            largest = float(sizes.max())
            if 0 < largest <= OPERAND_FACTORS * min(float(sizes.min()), 1):
                q, k = matmul.inputs
                return ops.matmul(q * (factors / largest), k), largest
    return value, 1.0


def _scores(value: Value, matrix: Shape, max_masks: int = 3) -> _Scores | None:
    """Match a scaled matmul to which at most `max_masks` masks are applied, by addition or by selection.

    Each mask may see the scores under a shape of its own. The matmul's last two sizes must be `matrix`.
    """
    if isinstance(value.op, Reshape) and not value.is_constant:
        found = _scores(value.inputs[0], matrix, max_masks)
        return None if found is None else found.reshaped(value.inputs[0].shape, value.shape)
    matmul, factor = without_factor(_stripped(value), SCORE_FACTORS)
    matmul, largest = _with_scaled_queries(_stripped(matmul))
    if isinstance(matmul.op, MatMul) and not matmul.is_constant:
        return _Scores(matmul, factor * largest) if matmul.shape[-2:] == matrix else None
    if is_map(matmul, "tanh") and factor > 0:
        uncapped = _scores(matmul.inputs[0], matrix, 0)
        return (
            None if uncapped is None or uncapped.softcap else _Scores(uncapped.matmul, uncapped.scale * factor, factor)
        )
    if not max_masks or not (is_map(value, "add") or is_map(value, "where")):
        return None
    *conditions, a, b = value.inputs
    for inner, other in ((a, b), (b, a)):
        found = _scores(inner, matrix, max_masks - 1) if inner.shape == value.shape else None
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


def _softmax_operand(weights: Value) -> Value | None:
    """Match a softmax along the last axis, also as the arithmetic that `ops.softmax` gives for very long rows."""
    if isinstance(weights.op, Softmax) and not weights.is_constant:
        return weights.inputs[0]

    def before_reduction(value: Value, function: str, reduction: Literal["add", "maximum"]) -> Value | None:
        """Match `x <function> reduction(x)`."""
        if not is_map(value, function):
            return None
        x, reduced = value.inputs
        return x if reduced.op == Reduce(reduction, (x.rank - 1,)) and reduced.inputs[0] is x else None

    powers = before_reduction(weights, "divide", "add")
    if powers is None or not is_map(powers, "exp"):
        return None
    return before_reduction(powers.inputs[0], "subtract", "maximum")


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
    logits = _softmax_operand(weights)
    if logits is None:
        return None
    masked = _stripped(logits)
    found = _scores(masked, masked.shape[-2:])
    if found is None:
        return None
    (matmul, scale, softcap, visible, fill, mask), diagonal = _without_causal_mask(found, *masked.shape[-2:])
    (q, q_scale), (k, k_scale) = (_unscaled(operand) for operand in matmul.inputs)
    k, v, batch = ops.move_axis(k, -1, -2), value.inputs[1], masked.shape[:-2]
    scale *= q_scale * k_scale
    # PyTorch's exporter multiplies a float16 model's queries and keys as they are, and widens the rest.
    mixed = (matmul.dtype, value.dtype) == (FLOAT16, FLOAT32)
    if matmul.dtype != value.dtype and not mixed:
        return None
    if mixed and is_map(v, "cast") and v.inputs[0].dtype == FLOAT16:
        v = v.inputs[0]
    operands = [_rebatched(q, matmul.shape[:-2], batch), _rebatched(k, matmul.shape[:-2], batch)]
    operands.append(_rebatched(v, value.shape[:-2], batch))
    operands += [x for x in (mask, visible) if x is not None]
    operands, batch = _sharing_heads(operands, batch)
    operands[:3] = (ops.cast(x, value.dtype) for x in operands[:3])
    op = Attention(scale, guarded, fill, softcap, last_diagonal=diagonal)
    fused = for_kernels(op.of(operands, value.dtype, batch), target)
    return None if fused is None else ops.reshape(fused, value.shape)


def lower_attention(value: Value, target: Target) -> Value:
    """Return an `Attention` in a form that the kernels run or, where none fits, as matmuls and a softmax."""
    fused = for_kernels(value, target)
    return written_out(value) if fused is None else fused
