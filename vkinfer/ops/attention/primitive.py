"""The primitive of scaled dot-product attention, and its formula in plain arithmetic."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vkinfer.core.dtypes import BOOL, INT32, Array, DType
from vkinfer.core.graph import Value, apply, constant, elementwise
from vkinfer.core.primitive import Primitive
from vkinfer.core.symbolic import is_symbolic
from vkinfer.ops.creation import Iota, concat, positions
from vkinfer.ops.gathering import take_along_axis
from vkinfer.ops.linalg import matmul
from vkinfer.ops.pointwise import cast, equal, minimum, tanh, where
from vkinfer.ops.reductions import Softmax, reduce, softmax
from vkinfer.ops.views import broadcast_to, move_axis, reshape, slice_axis, split, unsqueeze


class AttentionSteps(NamedTuple):
    """The intermediate results of attention, each [..., queries, keys], and its output."""

    scores: Value
    """Q K^T * scale."""
    capped: Value
    """The scores after the soft cap."""
    masked: Value
    """The capped scores after the masks."""
    weights: Value
    """The result of the softmax."""
    output: Value


@dataclass(frozen=True)
class Attention(Primitive):
    """softmax(where(visible, cap(Q K^T * scale), fill) + mask) V, over the keys that each query sees.

    The operands are Q [..., queries, head_dim], K [..., keys, head_dim] and V [..., keys, value_dim], which may be
    narrower floats than the result, and then any of these, in this order. Their leading axes broadcast.

    - `mask`: floats [..., queries, keys].
    - `visible`: booleans [..., queries, keys].
    - `spans`: int32 [..., 1, 2]. Each pair is the position of the first query, and the number of keys. The later rows
      of K and V may hold anything. Without spans, the first query is at zero and all keys count.
    - `sinks`: floats [..., 1, 1]. One more score in each softmax, which has no value.

    A key outside the band of diagonals is hidden whatever its score. If its value is not finite, it may still make the
    result NaN, as it does in the formula.
    """

    scale: float
    guarded: bool = False
    """Whether weights that are NaN, as when all of a query's keys are masked, count as zero."""
    fill: float = 0.0
    softcap: float = 0.0
    """If positive, scores are limited to `softcap * tanh(score / softcap)`."""
    first_diagonal: int | None = None
    last_diagonal: int | None = None
    """A query sees a key if the key's position minus its own lies in this band, which must not be empty."""
    new_keys_at: int | None = None
    """If set, the keys from the first query's position in `spans` on lie in K and V from this row on."""
    has_sinks: bool = False
    zero_empty_rows: bool = False
    """Whether a query gets zeros, and not NaN, if the band, `spans` and -inf in `mask` hide all of its keys."""
    grid_width: int = 0
    """If positive, the keys form a grid this wide, and `mask` has a term for each of its columns and then for each row.

    A key's mask is the sum of its two terms, as with relative positions that are decomposed by axis.
    """

    @property
    def is_symbolic(self) -> bool:
        return any(map(is_symbolic, (self.first_diagonal, self.last_diagonal, self.new_keys_at)))

    @property
    def is_banded(self) -> bool:
        """Whether it is causal or has a window."""
        return self.first_diagonal is not None or self.last_diagonal is not None

    @property
    def window(self) -> int | None:
        """The most keys that one query sees, or None if the band does not limit that."""
        if self.first_diagonal is None or self.last_diagonal is None:
            return None
        return self.last_diagonal - self.first_diagonal + 1

    def from_query(self, first: int) -> "Attention":
        """Return the same attention for a Q that lacks the `first` queries."""
        low, high = (None if x is None else x + first for x in (self.first_diagonal, self.last_diagonal))
        return replace(self, first_diagonal=low, last_diagonal=high)

    def operand_names(self, dtypes: Sequence[DType]) -> list[str]:
        """Name the operands after V, given their dtypes."""
        names = ["visible" if dtype == BOOL else "spans" if dtype == INT32 else "mask" for dtype in dtypes]
        return [*names[:-1], "sinks"] if self.has_sinks else names

    def reference(self, *arrays: Array) -> Array:
        q, k, v = (x.astype(np.float64) for x in arrays[:3])
        named = dict(zip(self.operand_names([x.dtype for x in arrays[3:]]), arrays[3:], strict=True))
        keys = np.arange(k.shape[-2])
        start, length = np.split(named.get("spans", np.array([[0, len(keys)]])).astype(np.int64), 2, -1)
        rows = keys if self.new_keys_at is None else np.where(keys < start, keys, keys - start + self.new_keys_at)
        seen = (keys < length) & (rows < len(keys))
        if self.new_keys_at is not None:
            rows = np.minimum(rows, len(keys) - 1).swapaxes(-1, -2)
            k, v = (np.take_along_axis(x, rows, -2) for x in (k, v))
        v = np.where(seen.swapaxes(-1, -2), v, 0) if "spans" in named else v
        diagonals = keys - start - np.arange(q.shape[-2])[:, None] if self.is_banded else 0
        if self.first_diagonal is not None:
            seen = seen & (diagonals >= self.first_diagonal)
        if self.last_diagonal is not None:
            seen = seen & (diagonals <= self.last_diagonal)

        scores, mask = q @ k.swapaxes(-1, -2) * self.scale, named.get("mask", 0)
        if self.grid_width:
            mask = sum(
                named["mask"][..., at] for at in (keys % self.grid_width, keys // self.grid_width + self.grid_width)
            )
        scores = np.tanh(scores / self.softcap) * self.softcap if self.softcap > 0 else scores
        scores = np.where(seen, np.where(named.get("visible", True), scores, self.fill) + mask, -np.inf)
        sinks = [np.broadcast_to(named["sinks"], (*scores.shape[:-1], 1))] if self.has_sinks else []
        weights = Softmax().reference(np.concatenate([scores, *sinks], -1))[..., : len(keys)]
        output = np.asarray((np.nan_to_num(weights) if self.guarded else weights) @ v)
        if self.zero_empty_rows:
            return np.where(((scores == -np.inf) | (mask == -np.inf)).all(-1, keepdims=True), 0, output)
        return output

    def of(self, operands: Sequence[Value], dtype: DType, batch: Sequence[int]) -> Value:
        """Apply the primitive. `batch` is what the operands' leading axes broadcast to."""
        return apply(self, operands, dtype, (*batch, operands[0].shape[-2], operands[2].shape[-1]))

    def steps(self, operands: Sequence[Value], dtype: DType, *, differentiable: bool = True) -> AttentionSteps:
        """Write the primitive out as matmuls and a softmax in `dtype`. They take memory for all the scores.

        Unless `differentiable` is set, the gradients of rows that the guard turns to zero are NaN.
        """
        q, k, v = (cast(x, dtype) for x in operands[:3])
        named = dict(zip(self.operand_names([x.dtype for x in operands[3:]]), operands[3:], strict=True))
        k, v, seen = self._seen_keys(q.shape[-2], k, v, named.get("spans"))
        scores = matmul(q, move_axis(k, -1, -2)) * self.scale
        masked = capped = tanh(scores / self.softcap) * self.softcap if self.softcap > 0 else scores
        if "visible" in named:
            masked = where(named["visible"], masked, self.fill)
        mask = cast(named["mask"], dtype) if "mask" in named else None
        if mask is not None and self.grid_width:
            columns, rows = split(mask, [self.grid_width, mask.shape[-1] - self.grid_width], -1)
            mask = reshape(unsqueeze(rows, [-1]) + unsqueeze(columns, [-2]), (*mask.shape[:-1], k.shape[-2]))
        masked = masked if mask is None else masked + mask
        logits = masked = masked if seen is None else where(seen, masked, -math.inf)

        # The scores of rows whose weights become zero are replaced too, since their gradients would otherwise be NaN.
        empty = None
        if self.zero_empty_rows:
            allowed = masked if mask is None else where(equal(mask, -math.inf), -math.inf, masked)
            empty = equal(reduce("maximum", allowed, [-1], keepdims=True), -math.inf)
            logits = where(empty, 0, logits)
        sinks = cast(named["sinks"], dtype) if self.has_sinks else None
        weights = _softmax(logits, sinks)
        if self.guarded:
            undefined = elementwise("isnan", weights)
            weights = where(undefined, 0, _softmax(where(undefined, 0, logits), sinks) if differentiable else weights)
        output = matmul(weights, v)
        if empty is not None:
            weights, output = where(empty, 0, weights), where(empty, 0, output)
        return AttentionSteps(scores, capped, masked, weights, output)

    def _seen_keys(self, queries: int, k: Value, v: Value, spans: Value | None) -> tuple[Value, Value, Value | None]:
        """Return K and V with each key at its position, and which keys each query sees, or None if it sees all."""
        if spans is None and not self.is_banded:
            return k, v, None
        # The device counts the keys. Constant positions would fold into a constant mask, as large as the scores.
        keys = unsqueeze(apply(Iota(k.shape[-2]), [], INT32, [k.shape[-2]]), [0])
        start, conditions = constant(0, INT32), []
        if spans is not None:
            start, held = slice_axis(spans, -1, 0, 1), keys < slice_axis(spans, -1, 1, 2)
            if self.new_keys_at is not None:
                rows = where(keys < start, keys, keys - start + self.new_keys_at)
                held, rows = held & (rows < k.shape[-2]), move_axis(minimum(rows, k.shape[-2] - 1), -1, -2)
                k, v = (take_along_axis(x, broadcast_to(rows, x.shape), -2) for x in (k, v))
            v = where(move_axis(held, -1, -2), v, 0)  # A weight of zero would not hide NaN.
            conditions.append(held)
        own = positions((queries, 1), 0) + start
        if self.first_diagonal is not None:
            conditions.append(keys >= own + self.first_diagonal)
        if self.last_diagonal is not None:
            conditions.append(keys <= own + self.last_diagonal)
        return k, v, functools.reduce(operator.and_, conditions)


@dataclass(frozen=True)
class DecodeAttention(Attention):
    """Attention that runs one query at a time, as in decoding, where the queries would not fill a tile."""


def _softmax(logits: Value, sinks: Value | None) -> Value:
    if sinks is None:
        return softmax(logits)
    return slice_axis(softmax(concat([logits, broadcast_to(sinks, (*logits.shape[:-1], 1))], -1)), -1, 0, -1)
