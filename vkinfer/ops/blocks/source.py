"""Matrices that lie in a file as GGUF's blocks, and that the host or the device rearranges for `PackedMatMul`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from vkinfer.core.dtypes import Array
from vkinfer.core.primitive import Primitive
from vkinfer.ops.packed import PackedMatMul


class BlockSource(Protocol):
    """A matrix whose blocks can be read again and again."""

    kind: str
    """ggml's name for the type."""
    packing: PackedMatMul

    def blocks(self) -> Iterator[Array]:
        """Read runs of rows, as uint8 [rows, bytes]."""

    def repacked(self, *, scales: bool) -> Array:
        """Return the matrix's quantised values, or its scales."""


@dataclass(frozen=True)
class Repacked(Primitive):
    """A primitive with no operands that loads a matrix's quantised values or its scales."""

    source: BlockSource
    is_scales: bool

    def reference(self, *arrays: Array) -> Array:
        return self.source.repacked(scales=self.is_scales)
