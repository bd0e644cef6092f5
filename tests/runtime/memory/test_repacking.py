"""The device rearranges GGUF's blocks exactly as the host does."""

import numpy as np
import pytest

from vkinfer.core.shapes import round_up
from vkinfer.gpu import Span
from vkinfer.ops.blocks.gguf_packing import REPACKINGS
from vkinfer.runtime.memory import repacking


@pytest.mark.parametrize("kind", repacking.BLOCK_BYTES)
def test_runs_that_end_anywhere_in_a_piece(device, kind, monkeypatch):
    monkeypatch.setattr(repacking, "_WEIGHTS_AT_ONCE", 1 << 14)
    rows = np.random.default_rng(0).integers(256, size=(201, 3 * repacking.BLOCK_BYTES[kind]), dtype=np.uint8)
    expected = REPACKINGS[kind].apply(rows, 3 * REPACKINGS[kind].op.span)
    buffers = [device.allocate(round_up(array.nbytes, 4)) for array in expected]
    repacking.repack(device, kind, REPACKINGS[kind].op, np.split(rows, [1, 190]), *buffers)
    for buffer, array in zip(buffers, expected, strict=True):
        assert device.download(Span(buffer, 0, array.nbytes)).tobytes() == array.tobytes()
