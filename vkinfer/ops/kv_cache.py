"""What a decoder's cache of keys and values needs beyond concatenation."""

from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value, apply
from vkinfer.core.primitive import Primitive
from vkinfer.core.symbolic import always_equal

MAX_COMPACTED = 1 << 15
"""One invocation loops over the tokens that move, and old drivers cut long loops short."""


@dataclass(frozen=True)
class CompactKV(Primitive):
    """In [batch, heads, tokens, width], move the tokens from `first` on down to each sequence's int32 start.

    Zeros follow them to the end. Starts are clamped to `first`, and width is a multiple of four.
    """

    first: int
    in_place: bool = False
    """Whether the operand may be overwritten. Only the compiler knows."""

    def reference(self, *arrays: Array) -> Array:
        x, starts = arrays
        result = x.copy()
        for batch, start in enumerate(np.clip(starts, 0, self.first)):
            result[batch, :, start:] = 0
            result[batch, :, start : start + x.shape[2] - self.first] = x[batch, :, self.first :]
        return result


def compact_kv(x: Value, first: int, starts: Value) -> Value:
    """Close the gap between each sequence's past, which may be padded, and the tokens that were put after it."""
    return x if always_equal(first, 0) else apply(CompactKV(first), [x, starts], x.dtype, x.shape)
