"""Uploads the commonest of GGUF's blocks as they are, and rearranges them on the device.

On the host that would take most of the time in which a model loads.
"""

from collections.abc import Iterable, Iterator, Sequence

from vkinfer.core.dtypes import Array
from vkinfer.core.shapes import ceil_div, round_up
from vkinfer.gpu import Buffer, Device, Dispatch, Span
from vkinfer.kernels.base.storage import Storage
from vkinfer.ops.blocks.source import BlockSource, Repacked
from vkinfer.ops.packed import PackedMatMul

BLOCK_BYTES = {"Q4_0": 18, "Q8_0": 34, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210}
"""The types that the shader knows."""
_WEIGHTS_AT_ONCE = 1 << 25
"""A power of two, so that each piece of the results starts at an offset that can be bound."""
_THREADS, _WEIGHTS_PER_THREAD = 128, 32


def whole_matrices(storages: Iterable[Storage]) -> dict[BlockSource, tuple[Storage, Storage]]:
    """Find the matrices that the shader can make, each with its quantised values and its scales."""
    parts = {x.constant.op: x for x in storages if x.constant is not None and isinstance(x.constant.op, Repacked)}
    return {
        op.source: (values, parts[Repacked(op.source, is_scales=True)])
        for op, values in parts.items()
        if not op.is_scales and op.source.kind in BLOCK_BYTES and Repacked(op.source, is_scales=True) in parts
    }


def _filled(device: Device, scratch: Buffer, size: int, runs: Iterable[Array]) -> Iterator[int]:
    """Upload the runs' bytes to `scratch`, and yield their number whenever it reaches `size`, and at the end."""
    used = 0
    for run in runs:
        rest = run.reshape(-1)
        while rest.size:
            part, rest = rest[: size - used], rest[size - used :]
            device.upload(Span(scratch, used, part.size), part)
            used = (used + part.size) % size
            if not used:
                yield size
    if used:
        yield used


def repack(device: Device, kind: str, op: PackedMatMul, runs: Sequence[Array], values: Buffer, scales: Buffer) -> None:
    """Fill a matrix's two buffers from its runs of blocks."""
    block_bytes, first = BLOCK_BYTES[kind], 0
    constants = {"THREADS": _THREADS, "BITS": op.bits, "SPAN": op.span, "BLOCK_BYTES": block_bytes}
    pitches = [(values, op.span * op.bits // 8), (scales, 4 * op.superblock_words if op.superblock else 2)]
    size = min(_WEIGHTS_AT_ONCE // op.span * block_bytes, sum(run.size for run in runs))
    scratch = device.allocate(round_up(size, 4) + 4)
    for nbytes in _filled(device, scratch, size, runs):
        count = nbytes // block_bytes
        spans = [Span(buffer, first * pitch, round_up(count * pitch, 4)) for buffer, pitch in pitches]
        spans.append(Span(scratch, 0, scratch.size))
        grid = ceil_div(count * op.span, _THREADS * _WEIGHTS_PER_THREAD), 1, 1
        device.record([Dispatch(f"{kind} weights", "repack_blocks", constants, {"count": count}, spans, grid)]).run()
        first += count
