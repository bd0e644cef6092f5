"""Matrix multiplication, and the primitives for fused attention."""

from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import BOOL, FLOAT32, NARROW_FLOATS, Array, is_float
from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import Value, apply
from vkinfer.core.primitive import Primitive
from vkinfer.core.shapes import broadcast_shapes
from vkinfer.ops.creation import full
from vkinfer.ops.pointwise import cast
from vkinfer.ops.reductions import Softmax
from vkinfer.ops.views import reshape, squeeze, unsqueeze


@dataclass(frozen=True)
class MatMul(Primitive):
    """[..., M, K] times [..., K, N]. The leading axes broadcast."""

    def reference(self, *arrays: Array) -> Array:
        a, b = (x.astype(np.float64) if is_float(x.dtype) else x for x in arrays)
        return np.asarray(a @ b)


@dataclass(frozen=True)
class Attention(Primitive):
    """softmax(where(visible, Q K^T * scale, fill) + mask) V. The compiler creates it where it finds that formula.

    The operands are Q, K and V, then optionally the mask, then optionally `visible`, which is the only boolean one.
    """

    scale: float
    guarded: bool = False
    """Whether weights that are NaN, as when all of a query's keys are masked, count as zero."""
    fill: float = 0.0

    def reference(self, *arrays: Array) -> Array:
        q, k, v, *masks = (x if x.dtype == BOOL else x.astype(np.float64) for x in arrays)
        scores = q @ k.swapaxes(-1, -2) * self.scale
        for mask in reversed(masks):
            scores = np.where(mask, scores, self.fill) if mask.dtype == BOOL else scores + mask
        weights = Softmax().reference(scores)
        return np.asarray((np.nan_to_num(weights) if self.guarded else weights) @ v)


@dataclass(frozen=True)
class DecodeAttention(Attention):
    """Attention with too few queries to fill a tile, as in decoding. K and V may be narrower floats than Q."""

    skips: bool = False
    """Whether the values of keys that are not visible count as zero. All queries must then see the same keys."""

    def reference(self, *arrays: Array) -> Array:
        q, k, v, *masks = arrays
        return super().reference(q, k, np.where(masks[-1].swapaxes(-1, -2), v, 0) if self.skips else v, *masks)


def matmul(a: Value, b: Value) -> Value:
    """Multiply matrices by NumPy's rules for vectors and batches."""
    if a.rank == 0 or b.rank == 0 or a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise ShapeError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    if a.dtype != b.dtype:
        raise ShapeError(f"cannot multiply matrices of dtypes {a.dtype} and {b.dtype}")
    if a.dtype in NARROW_FLOATS:
        return cast(matmul(cast(a, FLOAT32), cast(b, FLOAT32)), a.dtype)
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1])), [-1])
    if a.rank == 1:
        return squeeze(matmul(reshape(a, (1, a.size)), b), [-2])
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.shape[-1] == 0:
        return full(shape, 0, a.dtype)
    if a.shape[-1] == 1:
        # An outer product needs no sums. As an elementwise op, the one that gives rotary angles (positions times
        # frequencies) also keeps the float32 precision that it needs.
        return a * b
    return apply(MatMul(), [a, b], a.dtype, shape)
