"""Attention over a paged KV cache, which many sequences share.

A layer's cache is [2, heads, slots, width]: its keys, and then its values. A page is `PAGE` consecutive slots. Both
primitives write to the cache in place, so it must be an input that lies on the device and that nothing else reads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value, apply, constant, evaluate
from vkinfer.core.primitive import Primitive
from vkinfer.ops.attention.dot_product import attend, merge_heads
from vkinfer.ops.attention.primitive import Attention
from vkinfer.ops.attention.rotary import Rotation
from vkinfer.ops.checks import check_rank, check_shape
from vkinfer.ops.indexing import take
from vkinfer.ops.views import move_axis, reshape, split, unsqueeze

PAGE = 16
"""The tokens in a page. Sequences share only whole pages."""
NO_SLOT = -1
"""The slot of a token that pads a batch, which is not stored."""


@dataclass(frozen=True)
class WriteSlots(Primitive):
    """The cache, with keys and values [tokens, heads, width] written to the int32 slots [tokens]."""

    def reference(self, *arrays: Array) -> Array:
        cache, key, value, slots = arrays
        result, stored = cache.copy(), slots != NO_SLOT
        result[:, :, slots[stored]] = np.stack([key[stored], value[stored]]).swapaxes(1, 2)
        return result


@dataclass(frozen=True)
class PagedAttention(Primitive):
    """Attention from one new token of each sequence to its past and to itself. It also stores the new tokens.

    The operands are:

    - the queries [sequences, query heads, width], and the new keys and values [sequences, heads, width]
    - the cache
    - the page tables, as int32 [sequences, 2 + pages]. A row holds `first` and `end`, and then its pages. The past is
      the slots from `first` to `end`, counted along those pages.
    - the slots for the new tokens, as for `WriteSlots`
    - optionally, the sinks [query heads]
    - if `interleaved` is not None, the tables of the `Rotation` that the queries and the new keys still need
    """

    scale: float
    softcap: float
    interleaved: bool | None = None

    def without_rotation(self, operands: Sequence[Value]) -> tuple["PagedAttention", list[Value]]:
        """Return the same attention on operands that are already rotated."""
        if self.interleaved is None:
            return self, list(operands)
        query, key, *others, cos, sin = operands
        rotation = Rotation(cos, sin, self.interleaved)
        return replace(self, interleaved=None), [rotation(query), rotation(key), *others]

    def reference(self, *arrays: Array) -> Array:
        _, operands = self.without_rotation(list(map(constant, arrays)))
        queries, keys, values, cache, tables, _, *sinks = evaluate(operands)
        op, heads = Attention(self.scale, softcap=self.softcap, has_sinks=bool(sinks)), keys.shape[1]
        results = []
        for query, key, value, (first, end, *pages) in zip(queries, keys, values, tables.tolist(), strict=True):
            slots = [pages[index // PAGE] * PAGE + index % PAGE for index in range(first, end)]
            seen = np.concatenate([cache[:, :, slots], np.stack([key, value])[:, :, None]], 2)
            grouped = query.reshape(heads, -1, query.shape[-1])
            results.append(op.reference(grouped, *seen, *[x.reshape(heads, -1, 1) for x in sinks]))
        return np.reshape(results, queries.shape)


def attend_to_pages(
    query: Value,
    key: Value,
    value: Value,
    cache: Value,
    tables: Value,
    slots: Value,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Value | None = None,
    rotation: Rotation | None = None,
) -> Value:
    """Apply `PagedAttention`, and return [sequences, query heads * width]. The options are as for `attend`."""
    count, heads, width = _checked(query, key, value, cache)
    op = PagedAttention(1 / math.sqrt(width) if scale is None else scale, max(softcap, 0.0))
    operands = [query, key, value, cache, tables, slots, *([] if sinks is None else [sinks])]
    if rotation:
        op, operands = replace(op, interleaved=rotation.interleaved), [*operands, rotation.cos, rotation.sin]
    return reshape(apply(op, operands, query.dtype, query.shape), (count, heads * width))


def attend_to_slots(
    query: Value,
    key: Value,
    value: Value,
    cache: Value,
    context: Value,
    slots: Value,
    *,
    window: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Value | None = None,
    rotation: Rotation | None = None,
) -> Value:
    """Store a run of one sequence's tokens in `slots`, and return their causal attention, [tokens, heads * width].

    `context` lists the slots of all the tokens that they may see, in order, and so ends with `slots`. Those are
    gathered for flash attention, which takes little time beside the attention itself.
    """
    count, heads, width = _checked(query, key, value, cache)
    if rotation:
        query, key = rotation(query), rotation(key)
    written = apply(WriteSlots(), [cache, key, value, slots], cache.dtype, cache.shape)
    keys, values = split(take(written, context, 2), [1, 1], 0)
    output = attend(
        unsqueeze(move_axis(query, 0, 1), [0]),
        keys,
        values,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        causal=True,
        window=(None if window is None else window - 1, None),
        offset=context.size - count,
    )
    return reshape(merge_heads(output), (count, heads * width))


def _checked(query: Value, key: Value, value: Value, cache: Value) -> tuple[int, ...]:
    """Check that the operands fit the cache, and return the shape of the queries."""
    check_rank(query, "the queries", 3)
    (count, heads, _), (_, key_heads, _, width) = query.shape, cache.shape
    check_shape(query, "the queries", (count, heads // key_heads * key_heads, width))
    check_shape(key, "the keys", (count, key_heads, width))
    check_shape(value, "the values", key.shape)
    return query.shape
