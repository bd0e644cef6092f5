"""Scaled dot-product attention, which every attention operator shares.

It is written as softmax(q kT * scale) v with masks that add or select, since that is the form that the compiler fuses.
"""

import math
from dataclasses import dataclass

from vkinfer import ops
from vkinfer.core.dtypes import DType
from vkinfer.core.errors import ShapeError
from vkinfer.core.symbolic import always_equal
from vkinfer.onnx.lowerings.operands import check_broadcasts, check_rank, check_shape
from vkinfer.ops import Value


@dataclass(frozen=True)
class Attended:
    """The result, [batch, heads, queries, width], and the stages before it, each [batch, heads, queries, keys]."""

    output: Value
    scores: Value
    capped: Value
    masked: Value
    weights: Value


def split_heads(x: Value, heads: int, name: str) -> Value:
    """Turn [batch, tokens, heads * width] into [batch, heads, tokens, width]."""
    check_rank(x, name, 3)
    batch, tokens, hidden = x.shape
    if heads < 1 or hidden % heads:
        raise ShapeError(f"{name} has {hidden} features, which do not divide into {heads} heads")
    return ops.move_axis(ops.reshape(x, (batch, tokens, heads, hidden // heads)), 2, 1)


def merge_heads(x: Value) -> Value:
    """Turn [batch, heads, tokens, width] into [batch, tokens, heads * width]."""
    batch, heads, tokens, width = x.shape
    return ops.reshape(ops.move_axis(x, 1, 2), (batch, tokens, heads * width))


def extend(past_key: Value | None, past_value: Value | None, key: Value, value: Value) -> tuple[Value, Value]:
    """Append new keys and values to those of earlier steps."""
    if past_key is None and past_value is None:
        return key, value
    if past_key is None or past_value is None:
        raise ShapeError("past keys and past values must be given together")
    return ops.concat([past_key, key], 2), ops.concat([past_value, value], 2)


def write_cache(cache: Value, new: Value, start: Value) -> Value:
    """Overwrite the tokens of a cache [batch, heads, capacity, width] from `start` on, which may differ by batch."""
    check_rank(cache, "the past state", 4)
    batch, heads, tokens, width = new.shape
    check_shape(cache, "the past state", (batch, heads, cache.shape[2], width))
    offsets = ops.positions(cache.shape, 2) - start
    if tokens > 1:
        rows = (ops.positions(new.shape, 0) * heads + ops.positions(new.shape, 1)) * tokens
        sources = ops.squeeze(rows + ops.clip(offsets, 0, tokens - 1), [3])
        new = ops.take(ops.reshape(new, (batch * heads * tokens, width)), sources)
    return ops.where((offsets >= 0) & (offsets < tokens), new, cache)


def additive(allowed: Value, dtype: DType, penalty: float = -math.inf) -> Value:
    """Turn a boolean mask into one that is added to the scores."""
    return ops.where(allowed, ops.constant(0, dtype), penalty)


def distances(queries: int, keys: int, offset: Value | int) -> Value:
    """Return how far each key lies ahead of each query, when the first query stands at position `offset`."""
    return ops.positions((queries, keys), 1) - (ops.positions((queries, keys), 0) + offset)


def combined(masks: list[Value]) -> Value | None:
    """Add up additive masks."""
    return sum(masks[1:], masks[0]) if masks else None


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


def _without_rows(value: Value, kept: Value) -> Value:
    """Zero the values where `kept` [..., 1, keys] is false. A weight of zero would not hide a NaN in them."""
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
) -> Attended:
    """Attend over [batch, heads, tokens, width] in at least float32. Adjacent query heads may share a key head.

    `mask` is added to the scores. Where `visible` is false, a score is minus infinity whatever its key holds. `held`,
    of shape [batch, 1, 1, keys], is false for the places of a cache that hold no token, whose values do not count
    either. With `guard_empty_rows`, a query from which all keys are hidden gets zeros, not NaN.
    """
    _check_operands(query, key, value)
    batch, heads, queries, width = query.shape
    _, key_heads, keys, _ = key.shape
    square = (batch, heads, queries, keys)

    def grouped(x: Value) -> Value:
        if key_heads in (1, heads):
            return x
        groups = (key_heads, heads // key_heads) if x.shape[1] == heads else (x.shape[1], 1)
        return ops.reshape(x, (x.shape[0], *groups, *x.shape[2:]))

    def like_scores(x: Value) -> Value:
        check_broadcasts(x, "the mask", square)
        return grouped(ops.reshape(x, (*[1] * (4 - x.rank), *x.shape)))

    if held is not None:
        visible = held if visible is None else visible & held
        if not always_equal(queries, 1):
            value, held = _without_rows(value, held), None
    query = ops.widen(query)
    key, value = (grouped(ops.cast(x, query.dtype)) for x in (key, value))
    mask = None if mask is None else like_scores(ops.cast(mask, query.dtype))
    visible = None if visible is None else like_scores(visible)
    if held is not None and visible is not None:
        value = _without_rows(value, visible)  # In this form, the kernel for one query skips them and needs no copy.

    def hidden(x: Value) -> Value:
        return x if visible is None else ops.where(visible, x, -math.inf)

    scores = ops.matmul(grouped(query), ops.move_axis(key, -1, -2))
    scores = scores * (1 / math.sqrt(max(width, 1)) if scale is None else scale)
    capped = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    masked = logits = hidden(capped if mask is None else capped + mask)
    empty = None
    if guard_empty_rows and (mask is not None or visible is not None):
        penalties = hidden(ops.constant(0, query.dtype) if mask is None else mask)
        empty = ops.equal(ops.reduce("maximum", penalties, [-1], keepdims=True), -math.inf)
        if mask is not None:
            logits = hidden(capped + ops.where(empty, 0, mask))
    weights = ops.softmax(logits)
    output = ops.matmul(weights, value)
    if empty is not None:
        output, weights = ops.where(empty, 0, output), ops.where(empty, 0, weights)
    stages = (ops.reshape(stage, square) for stage in (scores, capped, masked, weights))
    return Attended(ops.reshape(output, (batch, heads, queries, value.shape[-1])), *stages)
