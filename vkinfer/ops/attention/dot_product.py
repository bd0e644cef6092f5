"""Scaled dot-product attention, and the splitting of features into heads.

Attention is written out as softmax(Q K^T * scale) V, with masks that are added or applied by `where`. The compiler
recognises that pattern, and replaces it by a fused kernel.
"""

import math
from dataclasses import dataclass

from vkinfer import ops
from vkinfer.core.errors import ShapeError
from vkinfer.core.symbolic import always_equal
from vkinfer.ops import Value
from vkinfer.ops.checks import check_broadcasts, check_rank


@dataclass(frozen=True)
class AttentionResult:
    """The output, [batch, heads, queries, width], and the intermediate results, each [batch, heads, queries, keys]."""

    output: Value
    scores: Value
    """Q K^T * scale."""
    capped: Value
    """The scores after the soft cap."""
    masked: Value
    """The capped scores after the masks."""
    weights: Value
    """The result of the softmax."""


def split_heads(x: Value, heads: int, name: str) -> Value:
    """Turn [batch, tokens, heads * width] into [batch, heads, tokens, width]. Errors call `x` by `name`."""
    check_rank(x, name, 3)
    batch, tokens, features = x.shape
    if heads < 1 or features % heads:
        raise ShapeError(f"{name} has {features} features, which do not divide into {heads} heads")
    return ops.move_axis(ops.reshape(x, (batch, tokens, heads, features // heads)), 2, 1)


def merge_heads(x: Value) -> Value:
    """Turn [batch, heads, tokens, width] into [batch, tokens, heads * width]."""
    batch, heads, tokens, width = x.shape
    return ops.reshape(ops.move_axis(x, 1, 2), (batch, tokens, heads * width))


def _check_operands(query: Value, key: Value, value: Value) -> None:
    fits = (
        query.rank == key.rank == value.rank == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and key.shape[1] > 0
        and query.shape[1] % key.shape[1] == 0
    )
    if not fits:
        raise ShapeError(
            f"queries {list(query.shape)}, keys {list(key.shape)} and values {list(value.shape)} "
            "do not fit each other as [batch, heads, tokens, width]"
        )


def _zero_rows(value: Value, kept: Value) -> Value:
    """Zero the rows of `value` where `kept` [..., 1, keys] is false. They may hold NaN, and zero times NaN is NaN."""
    return ops.where(ops.reshape(kept, (*kept.shape[:-2], kept.shape[-1], 1)), value, 0)


def attend(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    visible: Value | None = None,
    held: Value | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    guard_empty_rows: bool = False,
) -> AttentionResult:
    """Attend over [batch, heads, tokens, width], in at least float32.

    Adjacent query heads may share a key and value head, as in grouped-query attention. `mask` is added to the scores.
    Where the boolean `visible` is false, the score is minus infinity even if the key holds NaN. The boolean `held`, of
    shape [batch, 1, 1, keys], is false for the unused entries of a KV cache, whose keys and values are both ignored.

    `scale` defaults to 1 / sqrt(width). A positive `softcap` limits the scores to `softcap * tanh(score / softcap)`.
    With `guard_empty_rows`, a query whose keys are all masked gets zeros instead of NaN.
    """
    _check_operands(query, key, value)
    batch, heads, queries, width = query.shape
    _, key_heads, keys, _ = key.shape
    scores_shape = (batch, heads, queries, keys)

    def grouped(x: Value) -> Value:
        """Split the head axis into [key heads, query heads per key head], so that shared keys broadcast."""
        if key_heads in (1, heads):
            return x
        groups = (key_heads, heads // key_heads) if x.shape[1] == heads else (x.shape[1], 1)
        return ops.reshape(x, (x.shape[0], *groups, *x.shape[2:]))

    def like_scores(x: Value) -> Value:
        check_broadcasts(x, "the mask", scores_shape)
        return grouped(ops.reshape(x, (*[1] * (4 - x.rank), *x.shape)))

    if held is not None:
        visible = held if visible is None else visible & held
        if not always_equal(queries, 1):
            value, held = _zero_rows(value, held), None
    query = ops.widen(query)
    key, value = (grouped(ops.cast(x, query.dtype)) for x in (key, value))
    mask = None if mask is None else like_scores(ops.cast(mask, query.dtype))
    visible = None if visible is None else like_scores(visible)
    if held is not None and visible is not None:
        # The decode attention kernel recognises this form and skips the hidden rows, so the cache is not copied.
        value = _zero_rows(value, visible)

    def hide(x: Value) -> Value:
        return x if visible is None else ops.where(visible, x, -math.inf)

    scores = ops.matmul(grouped(query), ops.move_axis(key, -1, -2))
    scores = scores * (1 / math.sqrt(max(width, 1)) if scale is None else scale)
    capped = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    masked = logits = hide(capped if mask is None else capped + mask)
    empty = None
    if guard_empty_rows and (mask is not None or visible is not None):
        penalties = hide(ops.constant(0, query.dtype) if mask is None else mask)
        empty = ops.equal(ops.reduce("maximum", penalties, [-1], keepdims=True), -math.inf)
        if mask is not None:
            logits = hide(capped + ops.where(empty, 0, mask))
    weights = ops.softmax(logits)
    output = ops.matmul(weights, value)
    if empty is not None:
        output, weights = ops.where(empty, 0, output), ops.where(empty, 0, weights)
    intermediates = (ops.reshape(x, scores_shape) for x in (scores, capped, masked, weights))
    return AttentionResult(ops.reshape(output, (batch, heads, queries, value.shape[-1])), *intermediates)
