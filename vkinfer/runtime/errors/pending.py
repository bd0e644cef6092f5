"""Turns the out-of-range indices and float16 overflows that kernels report into exceptions.

A run that waits for the device raises at once. An asynchronous run attaches a `PendingError` to its results instead.
Pending errors propagate to everything computed from those results, and are raised when a tensor is read. So the
exception reaches the code that would otherwise have received wrong numbers.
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
    """The outcome of one run. `read` is called once, after the run has finished, and returns its fault or None."""

    def __init__(self, submission: Submission, read: Callable[[], _Fault | None]) -> None:
        self.reported = False
        """Whether the fault has been raised at least once."""
        self._submission: Submission | None = submission
        self._read: Callable[[], _Fault | None] | None = read
        self._fault: _Fault | None = None
        self._lock = threading.Lock()

    @property
    def pending(self) -> bool:
        """Whether the run may still be in flight, in which case `fault` waits for it."""
        submission = self._submission
        return submission is not None and submission.pending

    def fault(self) -> _Fault | None:
        """Wait for the run, and return its fault, if there was one."""
        submission = self._submission
        if submission is not None:
            submission.wait()
            with self._lock:
                if self._read is not None:
                    self._fault = self._read()
                self._submission = self._read = None
        return self._fault

    def raise_fault(self) -> None:
        """Wait for the run, and raise its fault if it had one."""
        fault = self.fault()
        if fault is not None:
            self.reported = True
            raise fault.kind(fault.message)

    def raise_overflow(self) -> None:
        """Wait for the run, and raise its fault if that is an overflow."""
        if (fault := self.fault()) is not None and fault.kind is PrecisionError:
            self.raise_fault()


class FaultRecords:
    """The host memory in which a plan's kernels report faults (shaders/glsl/common/faults.glsl).

    Only one run may use it at a time.
    """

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

    def watch(self, submission: Submission) -> RunStatus:
        """Return the status of a run that is about to be submitted.

        The previous run used the same memory, so this first waits for that run and reads its outcome.
        """
        if self._latest is None or self._latest.fault() is not None:
            self._latest = None
            self._memory.fill(0)
            if self.overflows is not None:
                self.overflows.clear()
        self._latest = RunStatus(submission, self._read)
        return self._latest


def _first_fault(words: memoryview, checks: list[IndexCheck], overflows: OverflowRecords | None) -> _Fault | None:
    """Read a finished run's records. An overflow takes priority, since its wrong values may have caused a bad index."""
    if overflows is not None and (message := overflows.report()) is not None:
        return _Fault(PrecisionError, message)
    if not (checks and any(flags := words[::_WORDS])):
        return None
    first = flags.tolist().index(1)
    _, lowest, highest, low, high = words[first * _WORDS :][:5]
    origin, name = checks[first]
    message = out_of_range_message(name, high << 32 | low & 0xFFFFFFFF, lowest, highest)
    return _Fault(IndexingError, f"{origin}: {message}" if origin else message)


class PendingError(NamedTuple):
    """An asynchronous run on which a tensor's contents depend, and which may turn out to have failed."""

    status: RunStatus
    repeats: bool
    """Whether every read raises. It is False for storage that was written in place, which also holds valid contents,
    and so raises only once.
    """

    @property
    def may_raise(self) -> bool:
        """Whether reading the tensor may still raise this error."""
        return self.repeats or not self.status.reported


def still_pending(pending_errors: Iterable[PendingError]) -> tuple[PendingError, ...]:
    """Drop the errors that can no longer raise, so that they do not accumulate in a loop.

    Runs that are in flight are kept. Of the runs that failed, the first is kept for each value of `repeats`.
    """
    kept: dict[PendingError | bool, PendingError] = {}
    for error in pending_errors:
        if error.status.pending:
            kept[error] = error
        elif error.may_raise and error.status.fault() is not None:
            kept.setdefault(error.repeats, error)
    return tuple(kept.values())


def raise_pending(pending_errors: Iterable[PendingError]) -> None:
    """Wait for each error's run, and raise the first fault."""
    for error in pending_errors:
        if error.may_raise:
            error.status.raise_fault()
