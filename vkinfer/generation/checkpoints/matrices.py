"""Matrices of weights as the device holds them. Each is read when it is uploaded, and the host keeps no copy."""

import math
import os
import threading
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, get_args

import numpy as np

from vkinfer import ops
from vkinfer.core.arguments import Precision
from vkinfer.core.dtypes import BFLOAT16, FLOAT32, UINT8, Array, DType
from vkinfer.core.errors import InputError, ModelError
from vkinfer.core.graph import apply
from vkinfer.core.primitive import Primitive
from vkinfer.generation.checkpoints.tensors import ELEMENTS_AT_ONCE, FLOATS, FileTensor
from vkinfer.ops import Value
from vkinfer.ops.blocks.gguf_packing import REPACKINGS
from vkinfer.ops.blocks.lookup import take_packed_rows
from vkinfer.ops.blocks.source import BLOCK_BYTES, Repacked
from vkinfer.ops.linalg import MatMul
from vkinfer.ops.packed import PackedMatMul

Quantization = Literal["q4_0", "q8_0"]
QUANTIZATIONS = get_args(Quantization)


def check_quantization(quantize: object) -> None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in QUANTIZATIONS):
        raise InputError(f"quantize must be {' or '.join(map(repr, QUANTIZATIONS))}, not {quantize!r}")


class Matrix(NamedTuple):
    """Weights [outputs, inputs], or [experts, outputs, inputs]."""

    operands: tuple[Value, ...]
    """The floats, or the quantised values and their scales."""
    packing: PackedMatMul | None
    nbytes: int
    """The memory that it takes on the device."""

    def multiply(self, x: Value) -> Value:
        """Turn float32 [rows, inputs] into [rows, outputs]."""
        if self.packing:
            return self.packing.of(x, *self.operands)
        # The kernels widen 16-bit weights as they load them, where `ops.matmul` would store a float32 copy.
        (weights,) = self.operands
        return apply(MatMul(), [x, ops.move_axis(weights, 0, 1)], x.dtype, (x.shape[0], weights.shape[0]))

    def rows(self, indices: Value) -> Value:
        """Look up rows, as float32 [count, inputs]."""
        if self.packing:
            return take_packed_rows(self.packing, self.operands[0], self.operands[1], indices)
        return ops.cast(ops.take(self.operands[0], indices), FLOAT32)


def matrix(tensor: FileTensor, precision: Precision, quantize: Quantization | None = None) -> Matrix:
    """Describe a matrix without reading it. `quantize` applies to floats whose rows are whole blocks."""
    quantizes = quantize is not None and tensor.kind in FLOATS and tensor.shape[-1] % 32 == 0
    if quantizes or tensor.kind in REPACKINGS:
        return _Repacker(tensor, str(quantize).upper() if quantizes else tensor.kind).matrix()
    dtype = FLOATS.get(tensor.kind, FLOAT32)
    # float16 precision narrows float32 weights if they fit, and its kernels cannot read bfloat16.
    narrowed = precision == "float16" and (dtype == FLOAT32 or (dtype == BFLOAT16 and len(tensor.shape) == 2))
    dtype = FLOAT32 if narrowed else dtype

    def read() -> Array:
        return _gathered(tensor.chunks(lambda chunk: [tensor.decoded(chunk)]), [(dtype, tensor.shape)])[0]

    value = _lazy(_Read(read), dtype, tensor.shape)
    return Matrix((value,), None, value.size * (2 if narrowed and value.rank == 2 else dtype.itemsize))


class _Read(Primitive):
    """A weight that is read whenever its contents are needed."""

    def __init__(self, read: Callable[[], Array]) -> None:
        self._read = read

    def reference(self, *arrays: Array) -> Array:
        return self._read()


def _lazy(op: Primitive, dtype: DType, shape: tuple[int, ...]) -> Value:
    value = Value(dtype, shape, op)
    value.is_constant, value.digest = True, os.urandom(16)
    return value


def _gathered(chunks: Iterable[Iterable[Array]], likes: Iterable[tuple[DType, tuple[int, ...]]]) -> list[Array]:
    """Fill arrays of the given dtypes and shapes. Each chunk holds the next part of each of them."""
    results = [np.empty(shape, dtype) for dtype, shape in likes]
    filled = [0] * len(results)
    for parts in chunks:
        for index, part in enumerate(parts):
            results[index].reshape(-1)[filled[index] : filled[index] + part.size] = part.reshape(-1)
            filled[index] += part.size
    return results


class _Repacker:
    """The `BlockSource` of a tensor. It makes the quantised values and the scales in one pass.

    The values are larger, and so are uploaded first. The scales are kept until they are asked for.
    """

    def __init__(self, tensor: FileTensor, kind: str) -> None:
        self._tensor, self.kind, self._repacking = tensor, kind, REPACKINGS[kind]
        values, scales = ((*tensor.shape[:-1], *shape[1:]) for shape in self._repacking.shapes(1, tensor.shape[-1]))
        self._likes = (UINT8, values), (self._repacking.scales_dtype, scales)
        self.packing = self._repacking.op
        self.block_count = math.prod(tensor.shape) // self.packing.span
        self._lock = threading.Lock()
        self._scales: Array | None = None

    def matrix(self) -> Matrix:
        operands = _lazy(Repacked(self, False), *self._likes[0]), _lazy(Repacked(self, True), *self._likes[1])
        nbytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self._likes)
        return Matrix(operands, self.packing, nbytes)

    def read_blocks(self, first: int, target: Array) -> None:
        tensor, span, block_bytes = self._tensor, self.packing.span, BLOCK_BYTES[self.kind]
        if tensor.kind == self.kind:
            tensor.read_into(target, first * block_bytes)
            return
        blocks, float_bytes = target.reshape(-1, block_bytes), span * FLOATS[tensor.kind].itemsize
        for start in range(0, len(blocks), ELEMENTS_AT_ONCE // span):
            part = blocks[start : start + ELEMENTS_AT_ONCE // span]
            floats = np.empty((len(part), float_bytes), UINT8)
            tensor.read_into(floats.reshape(-1), (first + start) * float_bytes)
            part[:] = self._as_blocks(floats)

    def repacked(self, *, scales: bool) -> Array:
        with self._lock:
            if not scales or self._scales is None:
                size_k, repack = self._tensor.shape[-1], self._repacking.apply
                parts = self._tensor.chunks(lambda chunk: repack(self._as_blocks(chunk), size_k))
                values, self._scales = _gathered(parts, self._likes)
                if not scales:
                    return values
            kept, self._scales = self._scales, None
            return kept

    def _as_blocks(self, chunk: Array) -> Array:
        if self._tensor.kind == self.kind:
            return chunk
        import gguf

        floats = self._tensor.decoded(chunk).astype(FLOAT32)
        if not np.isfinite(floats).all():
            raise ModelError(f'"{self._tensor.name}" holds an infinity or a NaN, so it cannot be quantised')
        return np.asarray(gguf.quantize(floats, gguf.GGMLQuantizationType[self.kind]))
