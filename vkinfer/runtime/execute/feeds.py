"""Copies a call's NumPy arrays to the device."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value
from vkinfer.core.symbolic import is_symbolic
from vkinfer.gpu import Buffer, Copy, Device, Span, Submission
from vkinfer.kernels.base.storage import Storage
from vkinfer.runtime.execute.results import typed
from vkinfer.runtime.memory.copying import copy_into

SEED, RUNS = -1, -2
"""Special operand indices. The input at `SEED` gets new random words in each run, and the input at `RUNS` gets the
number of the engine's earlier runs.
"""
SEEDS = random.Random()


class FeedBuffers:
    """Buffers for a plan's `inputs`, each of which comes with its storage and its index among a call's operands.

    The host writes a buffer directly if it can, and otherwise goes through staging memory.
    """

    def __init__(self, device: Device, inputs: Mapping[Value, tuple[Storage, int]]) -> None:
        self.buffers: dict[Storage, Buffer] = {}
        self.copies: list[Copy] = []
        """The copies out of staging memory, which must run before the plan's dispatches."""
        self.nbytes = 0
        self.reader: Submission | None = None
        """The latest submission that reads these buffers."""
        self._exact: list[tuple[int, Array]] = []
        self._symbolic: list[tuple[int, Buffer, Array | None]] = []
        self._device = device
        for value, (storage, index) in inputs.items():
            direct = device.allocate_feed(storage.nbytes)
            staging = buffer = self.buffers[storage] = direct or device.allocate(storage.nbytes)
            self.nbytes += buffer.size
            if is_symbolic(value.size):
                self._symbolic.append((index, buffer, buffer.host_view()))
                continue
            if direct is None and buffer.mapped is None:
                staging = device.allocate_staging(buffer.size, readback=False)
                self.nbytes += staging.size
                self.copies.append(Copy(Span(staging, 0, buffer.size), Span(buffer, 0, buffer.size)))
            self._exact.append((index, typed(staging.host_view(), value)))
        self._fed_bytes = sum(staging.nbytes for _, staging in self._exact)

    def write(self, arrays: Sequence[Any], run_count: int) -> None:
        """Wait until no earlier run can be reading the buffers, and copy a call's arrays into them."""
        if not (self._exact or self._symbolic):
            return
        if self.reader is not None:
            self.reader.wait()
        for index, staging in self._exact:
            if index >= 0:
                copy_into(staging, arrays[index])
            else:
                staging.view(np.uint64)[0] = SEEDS.getrandbits(64) if index == SEED else run_count
        nbytes = self._fed_bytes
        for index, buffer, memory in self._symbolic:
            array = arrays[index]
            nbytes += array.nbytes
            if memory is None:
                self._device.upload(Span(buffer, 0, array.nbytes), array)
            else:
                copy_into(typed(memory, array), array)
        self._device.stats.uploads.add(nbytes, len(self._exact) + len(self._symbolic))
