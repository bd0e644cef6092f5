"""Reads a segment's results back to the host.

Small results are copied out of staging memory. For large ones, that copy takes longer than the transfer from the
device. So if the device can write ordinary host memory, it writes large results straight into the arrays that the
caller receives (zero copy). That memory is reused only after the caller has dropped those arrays.
"""

import mmap
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value
from vkinfer.core.shapes import round_up
from vkinfer.core.traits import ALIGNMENT
from vkinfer.gpu import Buffer, Copy, Device, Recording, Span, Submission
from vkinfer.runtime.memory.copying import copy_into

LARGE_BYTES = 256 << 10
RUNS_BEFORE_ZERO_COPY = 2
"""Importing host memory into the device costs more than it saves for a plan that runs only once or twice."""
MAX_ZERO_COPY_BUFFERS = 2
"""Enough for a loop that keeps one result while it computes the next. A caller who keeps more gets copies."""

_ZERO_COPY_OWNERS: "weakref.WeakSet[ResultBuffers]" = weakref.WeakSet()


def _forget_zero_copy_buffers() -> None:
    """Stop using imported memory after a fork.

    Copy-on-write may give this process a new page, while the device would still write the old one.
    """
    for owner in list(_ZERO_COPY_OWNERS):
        owner.zero_copy_buffers = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_forget_zero_copy_buffers)


def typed(memory: Array | None, like: Value | Array) -> Array:
    """View the start of some bytes as an array of the same dtype and shape as `like`."""
    assert memory is not None
    return memory[: like.size * like.dtype.itemsize].view(like.dtype).reshape(like.shape)


def _copy(source: Buffer, target: Buffer, offset: int = 0) -> Copy:
    return Copy(Span(source, 0, source.size), Span(target, offset, source.size))


@dataclass(eq=False)
class _ZeroCopyBuffer:
    """Imported host memory for one run's large results, and the recording that copies the results into it."""

    memory: mmap.mmap
    download: Recording
    user: "weakref.ref[Array] | None" = None
    """The base of the arrays that were returned to the caller. The memory is in use while this is alive."""


class ResultBuffers:
    """Reads `values` back from their `buffers`. End the recording with `copies`, submit it, and call `collect`."""

    def __init__(self, device: Device, values: Sequence[Value], buffers: Sequence[Buffer]) -> None:
        self._device = device
        self._values = values
        self._runs = 0
        self.zero_copy_buffers: list[_ZeroCopyBuffer] = []
        self._staged: list[Array] = []
        self._large: dict[int, tuple[Buffer, int]] = {}
        self._large_bytes = 0
        self.copies: list[Copy] = []
        self.nbytes = 0
        large_copies = []
        for index, (value, buffer) in enumerate(zip(values, buffers, strict=False)):
            if buffer.mapped is not None:
                self._staged.append(typed(buffer.mapped, value))
                continue
            staging = device.allocate_staging(buffer.size, readback=True)
            self.nbytes += staging.size
            self._staged.append(typed(staging.mapped, value))
            if buffer.size >= LARGE_BYTES and device.writes_host_memory:
                large_copies.append(_copy(buffer, staging))
                self._large[index] = buffer, self._large_bytes
                self._large_bytes += round_up(buffer.size, ALIGNMENT)
            else:
                self.copies.append(_copy(buffer, staging))
        self._download = device.record(large_copies) if large_copies else None
        self._max_zero_copy_buffers = MAX_ZERO_COPY_BUFFERS
        self._read_bytes = sum(staged.nbytes for staged in self._staged)

    def collect(self, submission: Submission) -> list[Array]:
        """Wait for a submitted run, and return its results as arrays that no later run will change."""
        zero_copy = None
        if self._download is not None:
            zero_copy = self._free_zero_copy_buffer()
            (zero_copy.download if zero_copy else self._download).run()
        submission.wait()
        self._device.stats.downloads.add(self._read_bytes, len(self._staged))
        if self._read_bytes < LARGE_BYTES and zero_copy is None:
            return list(map(np.ndarray.copy, self._staged))
        if zero_copy is None:
            return [copy_into(np.empty_like(staged), staged) for staged in self._staged]
        memory = np.frombuffer(zero_copy.memory, np.uint8)
        zero_copy.user = weakref.ref(memory)  # Every view of `memory` keeps it alive.
        return [
            typed(memory[self._large[index][1] :], value) if index in self._large else staged.copy()
            for index, (value, staged) in enumerate(zip(self._values, self._staged, strict=True))
        ]

    def _free_zero_copy_buffer(self) -> _ZeroCopyBuffer | None:
        self._runs += 1
        for zero_copy in self.zero_copy_buffers:
            if zero_copy.user is None or zero_copy.user() is None:
                return zero_copy
        if self._runs <= RUNS_BEFORE_ZERO_COPY or len(self.zero_copy_buffers) >= self._max_zero_copy_buffers:
            return None
        imported = self._device.allocate_in_host(self._large_bytes)
        if imported is None:
            self._max_zero_copy_buffers = len(self.zero_copy_buffers)
            return None
        memory, target = imported
        copies = [_copy(buffer, target, offset) for buffer, offset in self._large.values()]
        zero_copy = _ZeroCopyBuffer(memory, self._device.record(copies))
        self.zero_copy_buffers.append(zero_copy)
        _ZERO_COPY_OWNERS.add(self)
        return zero_copy
