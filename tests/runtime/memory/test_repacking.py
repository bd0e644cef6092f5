"""The device rearranges GGUF's blocks exactly as the host does."""

import numpy as np
import pytest

from vkinfer.core.shapes import round_up
from vkinfer.core.workers import Workers
from vkinfer.gpu import Span
from vkinfer.ops.blocks.gguf_packing import REPACKINGS
from vkinfer.ops.blocks.source import BLOCK_BYTES
from vkinfer.runtime.memory import repacking


class Blocks:
    def __init__(self, kind, rows):
        self.kind, self.packing, self.block_count = kind, REPACKINGS[kind].op, 3 * rows
        self.rows = np.random.default_rng(rows).integers(256, size=(rows, 3 * BLOCK_BYTES[kind]), dtype=np.uint8)
        self.expected = REPACKINGS[kind].apply(self.rows, 3 * self.packing.span)

    def read_blocks(self, first, target):
        target[:] = self.rows.reshape(-1)[first * BLOCK_BYTES[self.kind] :][: target.size]


def repacked(device, sources):
    matrices = {x: [device.allocate(round_up(array.nbytes, 4)) for array in x.expected] for x in sources}
    with Workers(2) as pool:
        repacking.repack(device, matrices, pool)
    return matrices


@pytest.mark.parametrize("batch_bytes", [1, 40_000, 1 << 24])
def test_matrices_of_every_type_share_batches(device, batch_bytes, monkeypatch):
    monkeypatch.setattr(repacking, "_PIECE_WEIGHTS", 1 << 14)
    monkeypatch.setattr(repacking, "_BATCH_BYTES", batch_bytes)
    for source, buffers in repacked(device, [Blocks(kind, n) for n in (201, 1) for kind in BLOCK_BYTES]).items():
        for buffer, array in zip(buffers, source.expected, strict=True):
            assert device.download(Span(buffer, 0, array.nbytes)).tobytes() == array.tobytes()


def test_a_failed_read_reaches_the_caller(device):
    source = Blocks("Q4_0", 5)
    source.rows = None
    with pytest.raises(AttributeError):
        repacked(device, [source])
