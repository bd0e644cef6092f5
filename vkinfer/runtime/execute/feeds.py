"""Brings a call's arrays to the device."""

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
"""In place of a feed's index: random words, drawn for each run, and the number of the engine's earlier runs."""
SEEDS = random.Random()


class FeedBuffers:
    """Buffers for the `inputs` of a plan, each with its place among a call's arrays. `copies` must run first."""

    def __init__(self, device: Device, inputs: Mapping[Value, tuple[Storage, int]]) -> None:
        self.buffers: dict[Storage, Buffer] = {}
        self.copies: list[Copy] = []
        self.nbytes = 0
        self.reader: Submission | None = None
        """The work that was last given these buffers."""
        self._writes: list[tuple[int, Array]] = []
        self._varying: list[tuple[int, Buffer, Array | None]] = []
        self._device = device
        for value, (storage, index) in inputs.items():
            direct = device.allocate_feed(storage.nbytes)
            staging = buffer = self.buffers[storage] = direct or device.allocate(storage.nbytes)
            self.nbytes += buffer.size
            if is_symbolic(value.size):
                self._varying.append((index, buffer, buffer.host_view()))
                continue
            if direct is None and buffer.mapped is None:
                staging = device.allocate_staging(buffer.size, readback=False)
                self.nbytes += staging.size
                self.copies.append(Copy(Span(staging, 0, buffer.size), Span(buffer, 0, buffer.size)))
            self._writes.append((index, typed(staging.host_view(), value)))
        self._fed_bytes = sum(staging.nbytes for _, staging in self._writes)

    def write(self, arrays: Sequence[Any], runs: int) -> None:
        """Copy a call's arrays in, once no earlier run can still be reading."""
        if not (self._writes or self._varying):
            return
        if self.reader is not None:
            self.reader.wait()
        for index, staging in self._writes:
            if index >= 0:
                copy_into(staging, arrays[index])
            else:
                staging.view(np.uint64)[0] = SEEDS.getrandbits(64) if index == SEED else runs
        nbytes = self._fed_bytes
        for index, buffer, memory in self._varying:
            array = arrays[index]
            nbytes += array.nbytes
            if memory is None:
                self._device.upload(Span(buffer, 0, array.nbytes), array)
            else:
                copy_into(typed(memory, array), array)
        self._device.stats.uploads.add(nbytes, len(self._writes) + len(self._varying))
