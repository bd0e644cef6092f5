"""Tensors that lie in files, and are read a few rows at a time."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from vkinfer.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array
from vkinfer.core.errors import ModelError, UnsupportedError
from vkinfer.core.workers import Workers
from vkinfer.onnx.reading.datafile import LFS_POINTER, LFS_SIGNATURE, DataFile

FLOATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
ELEMENTS_AT_ONCE = 1 << 20
"""Fewer would have the loading threads wait for the interpreter, and more would leave the CPU's caches."""
_RUNS_AT_ONCE, _THREADS = 64, min(os.cpu_count() or 1, 6)
"""A tensor of more runs, such as a table of embeddings, gets threads of its own, or all others would wait for it."""

T = TypeVar("T")


def open_data(path: Path) -> DataFile:
    """Open a file of weights."""
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_SIGNATURE)) == LFS_SIGNATURE:
                raise ModelError(f"{path} is {LFS_POINTER}")
            return DataFile(path, file)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


class Extent(NamedTuple):
    """A range of a file's bytes."""

    file: DataFile
    offset: int
    size: int


class FileTensor(NamedTuple):
    """A row-major tensor. `kind` is its type, by the name that safetensors or ggml gives it, such as BF16 or Q4_K."""

    name: str
    kind: str
    shape: tuple[int, ...]
    extents: tuple[Extent, ...]
    """Where its rows lie, in order."""

    @property
    def rows(self) -> int:
        """The product of all sizes but the last."""
        return math.prod(self.shape[:-1])

    def split(self, sizes: Sequence[int]) -> Iterator[FileTensor]:
        """Yield runs of rows of a matrix that lies in one piece."""
        ((file, offset, size),) = self.extents
        for rows in sizes:
            length = size // self.rows * rows
            yield self._replace(shape=(rows, self.shape[-1]), extents=(Extent(file, offset, length),))
            offset += length

    def read_into(self, target: Array, start: int) -> None:
        """Fill an array of bytes with the tensor's, from byte `start` on."""
        for file, offset, size in self.extents:
            part = target[max(-start, 0) : max(size - start, 0)]
            if part.size:
                file.read_into(part.data, offset + max(start, 0))
            start -= size

    def chunks(self, convert: Callable[[Array], T]) -> Iterator[T]:
        """Read the tensor in runs of rows, each as uint8 [rows, bytes], and yield what `convert` makes of them."""
        row_bytes = sum(extent.size for extent in self.extents) // self.rows
        step = max(ELEMENTS_AT_ONCE // self.shape[-1], 1) * row_bytes
        runs = [
            Extent(file, offset + start, min(step, size - start))
            for file, offset, size in self.extents
            for start in range(0, size, step)
        ]

        def read(run: Extent) -> T:
            return convert(np.frombuffer(run.file.read(run.offset, run.size), np.uint8).reshape(-1, row_bytes))

        if len(runs) <= _RUNS_AT_ONCE:
            yield from map(read, runs)
            return
        with Workers(_THREADS, "vkinfer-rows") as pool:
            for start in range(0, len(runs), _RUNS_AT_ONCE):
                yield from pool.map(read, runs[start : start + _RUNS_AT_ONCE])

    def decoded(self, chunk: Array) -> Array:
        """Return the floats that one of the `chunks` stands for."""
        if self.kind in FLOATS:
            return chunk.view(FLOATS[self.kind])
        import gguf

        try:
            return np.asarray(gguf.dequantize(chunk, gguf.GGMLQuantizationType[self.kind]))
        except NotImplementedError:
            raise UnsupportedError(f'"{self.name}" has the type {self.kind}, which vkinfer cannot decode') from None

    def float32(self) -> Array:
        """Read the whole of a small tensor."""
        return np.concatenate(list(self.chunks(self.decoded))).astype(FLOAT32).reshape(self.shape)


def joined(tensors: Sequence[FileTensor], shape: tuple[int, ...]) -> FileTensor:
    """Return the tensor whose rows are those of `tensors`, one after the other."""
    first = tensors[0]
    for tensor in tensors:
        if tensor.kind != first.kind:
            raise UnsupportedError(f'"{first.name}" is {first.kind} and "{tensor.name}" is {tensor.kind}, not the same')
    return FileTensor(first.name, first.kind, shape, tuple(extent for tensor in tensors for extent in tensor.extents))
