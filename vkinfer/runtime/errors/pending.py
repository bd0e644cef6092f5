"""Turns the stray indices and the float16 overflows that kernels report into errors.

A run that waits raises at once. One that does not leaves a doubt on its results. Doubts pass to whatever is computed
from those, and reading a tensor settles them, so the error reaches the code that would have got the wrong numbers.
"""

from __future__ import annotations

import functools
import threading
from typing import TYPE_CHECKING, NamedTuple

from vkinfer.core.errors import Error, IndexingError, PrecisionError
from vkinfer.core.traits import ALIGNMENT
from vkinfer.ops.indexing import out_of_range_message

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping

    from vkinfer.compiler.codegen.task_builder import IndexCheck
    from vkinfer.gpu import Device, Submission
    from vkinfer.kernels.base.storage import Storage
    from vkinfer.runtime.errors.overflow import OverflowRecords

_WORDS = ALIGNMENT // 4


class _Fault(NamedTuple):
    kind: type[Error]
    message: str


class RunStatus:
    """Whether one run met a fault. `read` finds that out, once the run is done."""

    def __init__(self, work: Submission, read: Callable[[], _Fault | None]) -> None:
        self.reported = False
        self._work: Submission | None = work
        self._read: Callable[[], _Fault | None] | None = read
        self._problem: _Fault | None = None
        self._lock = threading.Lock()

    @property
    def pending(self) -> bool:
        """Whether `problem` may have to wait."""
        work = self._work
        return work is not None and work.pending

    def problem(self) -> _Fault | None:
        """Wait for the run, and return its fault, if there was one."""
        work = self._work
        if work is not None:
            work.wait()
            with self._lock:
                if self._read is not None:
                    self._problem = self._read()
                self._work = self._read = None
        return self._problem

    def raise_fault(self) -> None:
        """Wait for the run, and raise its fault."""
        problem = self.problem()
        if problem is not None:
            self.reported = True
            raise problem.kind(problem.message)

    def raise_overflow(self) -> None:
        """Wait for the run, and raise its fault if that is an overflow."""
        if (problem := self.problem()) is not None and problem.kind is PrecisionError:
            self.raise_fault()


class FaultRecords:
    """The host memory to which a plan's kernels report, for one run at a time. See shaders/glsl/common/faults.glsl."""

    def __init__(self, device: Device, checks: Mapping[Storage, IndexCheck], overflows: OverflowRecords | None) -> None:
        buffer = device.allocate_staging(max(len(checks), 1) * ALIGNMENT, readback=True)
        memory = buffer.mapped
        assert memory is not None
        self.overflows = overflows
        self.addresses = {storage: (buffer, number * ALIGNMENT) for number, storage in enumerate(checks)}
        words = memory.data.cast("i")  # Far quicker than NumPy for a few words.
        self._memory = memory
        self._read = functools.partial(_first_fault, words, list(checks.values()), overflows)
        self._latest: RunStatus | None = None

    def watch(self, work: Submission) -> RunStatus:
        """Return the verdict on work that is about to be submitted. The run before it is judged first."""
        if self._latest is None or self._latest.problem() is not None:
            self._latest = None
            self._memory.fill(0)
            if self.overflows is not None:
                self.overflows.clear()
        self._latest = RunStatus(work, self._read)
        return self._latest


def _first_fault(words: memoryview, checks: list[IndexCheck], overflows: OverflowRecords | None) -> _Fault | None:
    """An overflow comes first, since the wrong values that it leaves may be what made an index stray."""
    if overflows is not None and (message := overflows.report()) is not None:
        return _Fault(PrecisionError, message)
    if not (checks and any(claims := words[::_WORDS])):
        return None
    first = claims.tolist().index(1)
    _, least, greatest, low, high = words[first * _WORDS :][:5]
    origin, name = checks[first]
    message = out_of_range_message(name, high << 32 | low & 0xFFFFFFFF, least, greatest)
    return _Fault(IndexingError, f"{origin}: {message}" if origin else message)


class PendingError(NamedTuple):
    """A run on which a tensor's contents depend."""

    status: RunStatus
    lasting: bool
    """False for storage that was written in place. It holds good contents too, so it raises only once."""

    @property
    def stands(self) -> bool:
        """Whether it may still raise."""
        return self.lasting or not self.status.reported


def still_pending(pending_errors: Iterable[PendingError]) -> tuple[PendingError, ...]:
    """Keep the doubts whose runs are in flight, and the first fault of each kind, so that no loop piles them up."""
    kept: dict[PendingError | bool, PendingError] = {}
    for pending_error in pending_errors:
        if pending_error.status.pending:
            kept[pending_error] = pending_error
        elif pending_error.stands and pending_error.status.problem() is not None:
            kept.setdefault(pending_error.lasting, pending_error)
    return tuple(kept.values())


def raise_pending(pending_errors: Iterable[PendingError]) -> None:
    """Wait for the runs in doubt, and raise the first fault."""
    for pending_error in pending_errors:
        if pending_error.stands:
            pending_error.status.raise_fault()
