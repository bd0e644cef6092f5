"""Matrices that lie in a file as GGUF's blocks, and that the host or the device rearranges for `PackedMatMul`."""

from dataclasses import dataclass
from typing import Protocol

from vkinfer.core.dtypes import Array
from vkinfer.core.primitive import Primitive
from vkinfer.ops.packed import PackedMatMul

BLOCK_BYTES = {"Q4_0": 18, "Q8_0": 34, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210}
"""The types that the device can rearrange."""


class BlockSource(Protocol):
    """A matrix whose blocks can be read again and again."""

    kind: str
    """ggml's name for the type."""
    packing: PackedMatMul
    block_count: int

    def read_blocks(self, first: int, target: Array) -> None:
        """Fill an array of bytes with the blocks from number `first` on. Any thread may call this."""

    def repacked(self, *, scales: bool) -> Array:
        """Return the matrix's quantised values, or its scales."""


@dataclass(frozen=True)
class Repacked(Primitive):
    """A primitive with no operands that loads a matrix's quantised values or its scales."""

    source: BlockSource
    is_scales: bool

    def reference(self, *arrays: Array) -> Array:
        return self.source.repacked(scales=self.is_scales)
