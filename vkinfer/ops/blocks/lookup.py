"""Looks up rows of weights in `PackedMatMul`'s formats, so that a packed matrix can also be an embedding table."""

from dataclasses import dataclass

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, Array
from vkinfer.core.graph import Value, apply
from vkinfer.core.primitive import Primitive
from vkinfer.ops.packed import PackedMatMul


@dataclass(frozen=True)
class UnpackRows(Primitive):
    """The float32 [rows, K] that the last two operands of `packing` stand for."""

    packing: PackedMatMul

    def reference(self, *arrays: Array) -> Array:
        return self.packing.weights(*arrays)


def take_packed_rows(op: PackedMatMul, packed: Value, scales: Value, indices: Value) -> Value:
    """Return the rows that int32 `indices` [count] name, dequantised, as float32 [count, K]."""
    shape = (indices.shape[0], packed.shape[1] * 8 // op.bits)
    return apply(UnpackRows(op), [ops.take(packed, indices), ops.take(scales, indices)], FLOAT32, shape)
