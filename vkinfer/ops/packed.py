"""Matmul with block-quantised weights that stay packed on the device. Each block has its own scale."""

from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import INT8, SINGLE_OR_LESS, UINT8, Array, extremes
from vkinfer.core.errors import ShapeError
from vkinfer.core.graph import Value, apply
from vkinfer.core.primitive import Primitive
from vkinfer.core.symbolic import is_symbolic
from vkinfer.ops.creation import stack
from vkinfer.ops.pointwise import cast
from vkinfer.ops.views import slice_axis, unsqueeze


@dataclass(frozen=True)
class PackedMatMul(Primitive):
    """[..., K] times weights of [K, N], given as uint8 [N, bytes] and float scales [N, blocks, 1 or 2].

    Each row of bytes holds at least K unsigned quantised values, lowest bits first, in whole blocks of `block` values.
    A weight is `(quantised value - 2 ** (bits - 1) - offset) * scale`. The last axis of the scales holds each block's
    scale and then its offset. If that axis has size one, the offset is zero.
    """

    bits: int
    block: int

    def reference(self, *arrays: Array) -> Array:
        x, packed, scales = arrays
        quantized = (packed[..., None] >> np.arange(0, 8, self.bits, dtype=np.uint8)) & ((1 << self.bits) - 1)
        scales = scales.astype(np.float64)
        zeros = (1 << self.bits - 1) + scales[..., 1:].sum(-1, keepdims=True)
        weights = (quantized.reshape(len(packed), -1, self.block) - zeros) * scales[..., :1]
        return np.asarray(x.astype(np.float64) @ weights.reshape(len(packed), -1)[:, : x.shape[-1]].T)

    def takes(self, x: Value) -> bool:
        """Tell whether the kernels support this case. They read 32-bit words, and eight values of a block at a time."""
        aligned = self.block % 8 == self.block * self.bits % 32 == 0
        return aligned and x.dtype in SINGLE_OR_LESS and x.rank > 0 and not is_symbolic(x.shape[-1]) and x.shape[-1] > 0

    def of(self, x: Value, packed: Value, scales: Value) -> Value:
        """Apply the primitive."""
        columns, blocks, _ = scales.shape
        if not (blocks - 1) * self.block < x.shape[-1] <= blocks * self.block:
            raise ShapeError(f"cannot multiply {list(x.shape)} by {blocks} blocks of {self.block} weights")
        return apply(self, [x, packed, scales], x.dtype, (*x.shape[:-1], columns))


def to_bytes(quantized: Value, bits: int) -> Value:
    """Pack integers of 4 or 8 bits into bytes along the last axis. Signed ones are first offset by 2 ** (bits - 1)."""
    unsigned = (
        cast(cast(quantized, INT8), UINT8) + (1 << bits - 1) if extremes(quantized.dtype)[0] else cast(quantized, UINT8)
    )
    return unsigned if bits == 8 else slice_axis(unsigned, -1, 0, None, 2) + slice_axis(unsigned, -1, 1, None, 2) * 16


def with_offsets(scales: Value, offsets: Value | None) -> Value:
    """Combine scales [N, blocks] and any offsets into the [N, blocks, 1 or 2] that `PackedMatMul` takes."""
    return unsqueeze(scales, [2]) if offsets is None else stack([scales, cast(offsets, scales.dtype)], 2)
