"""Matrix products, and attention."""

from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import FLOAT32, NARROW_FLOATS, Array, is_float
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
    """softmax(Q K' * scale + mask) V, of Q, K, V and perhaps a mask. Only the compiler makes it, from that formula."""

    scale: float
    guarded: bool = False
    """Whether a query whose weights are NaN, as when its keys are all hidden, gets zeros."""

    def reference(self, *arrays: Array) -> Array:
        q, k, v, *mask = (x.astype(np.float64) for x in arrays)
        weights = Softmax().reference(q @ k.swapaxes(-1, -2) * self.scale + sum(mask))
        return np.asarray((np.nan_to_num(weights) if self.guarded else weights) @ v)


@dataclass(frozen=True)
class FewQueries(Attention):
    """Attention with too few queries to fill a tile. K and V may be narrower floats than Q."""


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
        # An outer product needs no sums. Those of positions and frequencies also need to stay in float32.
        return a * b
    return apply(MatMul(), [a, b], a.dtype, shape)
