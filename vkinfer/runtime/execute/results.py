"""Brings a segment's results to the host.

Small ones are copied out of staging memory. For large ones that copy takes longer than the transfer, so where the
device can write ordinary host memory they arrive in the very arrays that the caller gets. That memory is used again
only when the caller has let go of it.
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
RUNS_BEFORE_LENDING = 2
"""Registering memory with the device costs more than it saves on a plan that runs once."""
MAX_LOANS = 2
"""Enough for a loop that keeps one result while it makes the next. A caller who keeps more gets copies."""

_LENDERS: "weakref.WeakSet[ResultBuffers]" = weakref.WeakSet()


def _forget_loans() -> None:
    """After a fork, the system may move a page that the device knows by its old place."""
    for lender in list(_LENDERS):
        lender.loans = []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_forget_loans)


def typed(memory: Array | None, like: Value | Array) -> Array:
    """View the start of some bytes as an array of the same dtype and shape as `like`."""
    assert memory is not None
    return memory[: like.size * like.dtype.itemsize].view(like.dtype).reshape(like.shape)


def _copy(source: Buffer, target: Buffer, offset: int = 0) -> Copy:
    return Copy(Span(source, 0, source.size), Span(target, offset, source.size))


@dataclass(eq=False)
class _Loan:
    memory: mmap.mmap
    download: Recording
    borrower: "weakref.ref[Array] | None" = None


class ResultBuffers:
    """`copies` must end the segment's recording. Submit that, and then call `collect`."""

    def __init__(self, device: Device, values: Sequence[Value], buffers: Sequence[Buffer]) -> None:
        self._device = device
        self._values = values
        self._runs = 0
        self.loans: list[_Loan] = []
        self._staged: list[Array] = []
        self._large: dict[int, tuple[Buffer, int]] = {}
        self._large_bytes = 0
        self.copies: list[Copy] = []
        self.nbytes = 0
        large_copies = []
        for place, (value, buffer) in enumerate(zip(values, buffers, strict=False)):
            if buffer.mapped is not None:
                self._staged.append(typed(buffer.mapped, value))
                continue
            staging = device.allocate_staging(buffer.size, readback=True)
            self.nbytes += staging.size
            self._staged.append(typed(staging.mapped, value))
            if buffer.size >= LARGE_BYTES and device.writes_host_memory:
                large_copies.append(_copy(buffer, staging))
                self._large[place] = buffer, self._large_bytes
                self._large_bytes += round_up(buffer.size, ALIGNMENT)
            else:
                self.copies.append(_copy(buffer, staging))
        self._download = device.record(large_copies) if large_copies else None
        self._max_loans = MAX_LOANS
        self._read_bytes = sum(staged.nbytes for staged in self._staged)

    def collect(self, work: Submission) -> list[Array]:
        """Wait for submitted work, and return its results as arrays that no later run will change."""
        loan = None
        if self._download is not None:
            loan = self._free_loan()
            (loan.download if loan else self._download).run()
        work.wait()
        self._device.stats.downloads.add(self._read_bytes, len(self._staged))
        if self._read_bytes < LARGE_BYTES and loan is None:
            return list(map(np.ndarray.copy, self._staged))
        if loan is None:
            return [copy_into(np.empty_like(staged), staged) for staged in self._staged]
        memory = np.frombuffer(loan.memory, np.uint8)
        loan.borrower = weakref.ref(memory)  # Every view of `memory` keeps it alive.
        return [
            typed(memory[self._large[place][1] :], value) if place in self._large else staged.copy()
            for place, (value, staged) in enumerate(zip(self._values, self._staged, strict=True))
        ]

    def _free_loan(self) -> _Loan | None:
        self._runs += 1
        for loan in self.loans:
            if loan.borrower is None or loan.borrower() is None:
                return loan
        if self._runs <= RUNS_BEFORE_LENDING or len(self.loans) >= self._max_loans:
            return None
        imported = self._device.allocate_in_host(self._large_bytes)
        if imported is None:
            self._max_loans = len(self.loans)
            return None
        memory, target = imported
        copies = [_copy(buffer, target, offset) for buffer, offset in self._large.values()]
        loan = _Loan(memory, self._device.record(copies))
        self.loans.append(loan)
        _LENDERS.add(self)
        return loan
