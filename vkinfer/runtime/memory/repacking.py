"""Uploads the commonest of GGUF's blocks as they are, and rearranges them on the device.

On the host that would take most of the time in which a model loads. Threads read the file straight into staging memory,
while the device works on what they have read before.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.core.traits import ALIGNMENT
from vkinfer.core.workers import Workers
from vkinfer.gpu import Barrier, Buffer, Copy, Device, Dispatch, Span
from vkinfer.kernels.base.storage import Storage
from vkinfer.ops.blocks.source import BLOCK_BYTES, BlockSource, Repacked

_PIECE_WEIGHTS = 1 << 23
"""A power of two, so that each piece of the results starts at an offset that can be bound."""
_BATCH_BYTES, _BATCHES_AT_ONCE = 24 << 20, 3
_THREADS, _WEIGHTS_PER_THREAD = 128, 32


def whole_matrices(storages: Iterable[Storage]) -> dict[BlockSource, tuple[Storage, Storage]]:
    """Find the matrices that the shader can make, each with its quantised values and its scales."""
    parts = {x.constant.op: x for x in storages if x.constant is not None and isinstance(x.constant.op, Repacked)}
    return {
        op.source: (values, parts[Repacked(op.source, is_scales=True)])
        for op, values in parts.items()
        if not op.is_scales and op.source.kind in BLOCK_BYTES and Repacked(op.source, is_scales=True) in parts
    }


class _Piece(NamedTuple):
    """Some blocks of a matrix, which one thread reads and one dispatch rearranges."""

    source: BlockSource
    first: int
    blocks: int
    start: int
    """Their offset in the staging memory of their batch."""

    @property
    def stop(self) -> int:
        return self.start + self.blocks * BLOCK_BYTES[self.source.kind]

    @property
    def end(self) -> int:
        """Where the next piece may start. The shader reads a word past the last block."""
        return round_up(self.stop + 4, ALIGNMENT)

    def dispatch(self, scratch: Buffer, values: Buffer, scales: Buffer) -> Dispatch:
        kind, op = self.source.kind, self.source.packing
        constants = {"THREADS": _THREADS, "BITS": op.bits, "SPAN": op.span, "BLOCK_BYTES": BLOCK_BYTES[kind]}
        pitches = [(values, op.span * op.bits // 8), (scales, 4 * op.superblock_words if op.superblock else 2)]
        spans = [Span(buffer, self.first * pitch, round_up(self.blocks * pitch, 4)) for buffer, pitch in pitches]
        spans.append(Span(scratch, self.start, self.end - self.start))
        grid = ceil_div(self.blocks * op.span, _THREADS * _WEIGHTS_PER_THREAD), 1, 1
        return Dispatch(f"{kind} weights", "repack_blocks", constants, {"count": self.blocks}, spans, grid)


def _batches(sources: Iterable[BlockSource]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for source in sources:
        step = _PIECE_WEIGHTS // source.packing.span
        for first in range(0, source.block_count, step):
            piece = _Piece(source, first, min(step, source.block_count - first), batch[-1].end if batch else 0)
            if batch and piece.end > _BATCH_BYTES:
                yield batch
                batch, piece = [], piece._replace(start=0)
            batch.append(piece)
    yield batch


def repack(device: Device, matrices: Mapping[BlockSource, Sequence[Buffer]], pool: Workers) -> None:
    """Fill each matrix's two buffers, of quantised values and of scales."""
    batches = list(_batches(matrices))
    size = max(batch[-1].end for batch in batches)
    scratch = device.allocate(size)
    # A source may read back what it has written, for a checksum, which only cached memory allows at speed.
    idle = [device.allocate_staging(size, readback=True) for _ in batches[:_BATCHES_AT_ONCE]]
    reading: deque[tuple[list[_Piece], Buffer, list[Future[None]]]] = deque()

    def finish_oldest() -> Buffer:
        batch, staging, reads = reading.popleft()
        copy = Copy(Span(staging, 0, batch[-1].end), Span(scratch, 0, batch[-1].end))
        recording = device.record([copy, Barrier(), *(x.dispatch(scratch, *matrices[x.source]) for x in batch)])
        for read in reads:
            read.result()
        recording.run()
        return staging

    for batch in batches:
        staging = idle.pop() if idle else finish_oldest()
        host = staging.mapped
        assert host is not None
        reads = [pool.submit(x.source.read_blocks, x.first, host[x.start : x.stop]) for x in batch]
        reading.append((batch, staging, reads))
    while reading:
        finish_oldest()
