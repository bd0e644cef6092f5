"""Runs calls in the background, and delivers their results through futures.

The launcher thread starts each call with its results kept on the device, and queues their copy to staging memory right
behind it. The finisher thread waits for the copies in order and completes the futures. So while the device computes one
run, the next run's feeds are uploaded and the previous run's results are read.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import Any, NoReturn, TypeAlias

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.errors import Error
from vkinfer.core.shapes import round_up
from vkinfer.core.traits import ALIGNMENT
from vkinfer.core.workers import uninterrupted
from vkinfer.gpu import Buffer, Copy, Device, Span
from vkinfer.runtime.errors.pending import raise_pending
from vkinfer.runtime.memory.copying import copy_into
from vkinfer.runtime.memory.device_array import AnyArray, DeviceArray

MAX_IN_FLIGHT = 3
"""The number of runs that may be launched and not yet read back."""
MAX_PENDING = 8
"""With this many unfinished runs, `submit(wait=True)` blocks."""
_UNINTERRUPTED_SECONDS = 0.05
"""The longest that a blocked `submit` delays Ctrl-C."""

StartRun: TypeAlias = Callable[[], tuple[Sequence[AnyArray], Callable[[Callable[[], list[Array]]], Any]]]
"""Starts a call, and returns its outputs and a function `complete`. That function is given another, which waits for the
outputs and returns them as NumPy arrays, and it returns the future's result.
"""


def _fail(error: Exception) -> NoReturn:
    raise error


class _Readback:
    """The staging memory through which the outputs of one run are read back."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.staging: Buffer | None = None

    def start(self, outputs: Sequence[AnyArray]) -> Callable[[], list[Array]]:
        """Queue the copies, and return a function that waits for them. The caller may drop `outputs` at once."""
        spans = {index: x.span for index, x in enumerate(outputs) if isinstance(x, DeviceArray) and x.size}
        needed = sum(round_up(span.size, ALIGNMENT) for span in spans.values())
        staging = self.staging
        if staging is None or not needed <= staging.size <= 4 * needed:
            staging = self.staging = self._device.allocate_staging(needed, readback=True)
        memory = staging.mapped
        assert memory is not None
        arrays, copies, offset = [], [], 0
        for index, output in enumerate(outputs):
            if not isinstance(output, DeviceArray):
                arrays.append(output)
            elif index not in spans:
                arrays.append(np.empty(output.shape, output.dtype))
            else:
                copies.append(Copy(spans[index], Span(staging, offset, spans[index].size)))
                arrays.append(output.view_in(memory[offset:]))
                offset += round_up(spans[index].size, ALIGNMENT)
        submission = self._device.copy(copies)
        pending_errors = [error for x in outputs if isinstance(x, DeviceArray) for error in x.allocation.pending_errors]

        def collect() -> list[Array]:
            submission.wait()
            raise_pending(pending_errors)
            self._device.stats.downloads.add(offset, len(copies))
            return [copy_into(np.empty(x.shape, x.dtype), x) if index in spans else x for index, x in enumerate(arrays)]

        return collect


class Background:
    """Runs calls in the order of submission. Its threads start with the first call, and end when it is dropped."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._thread = threading.local()
        self._launcher, self._finisher = (
            ThreadPoolExecutor(1, f"vkinfer-{job}", setattr, (self._thread, "own", True))
            for job in ("launch", "finish")
        )
        self._free: LifoQueue[_Readback] = LifoQueue()
        for _ in range(MAX_IN_FLIGHT):
            self._free.put(_Readback(device))
        self._changed = threading.Condition()
        self._pending: set[Future[Any]] = set()

    def submit(self, future: Future[Any], prepare: Callable[[], StartRun], *, wait: bool) -> None:
        """Queue the call that `prepare` returns. Every error is delivered through `future`.

        With `wait`, first block while `MAX_PENDING` runs are unfinished.
        """
        try:
            self._device.queue.require_usable()  # A forked child has none of the threads.
            if wait and not self._in_callback:
                self._wait_for_room()
            try:
                start_run = prepare()
            except Exception as error:  # noqa: BLE001
                # The call fails on the background threads, in order, so that no callback runs on this thread.
                start_run = functools.partial(_fail, error)
            self._enqueue(future, start_run)
        except Error as error:
            future.set_exception(error)

    def close(self) -> None:
        """Refuse new calls, and wait for the queued ones.

        When a future's callback calls this, it does not wait, since the callback occupies a thread that the calls need.
        """
        for executor in (self._launcher, self._finisher):
            executor.shutdown(wait=not self._in_callback)
        for readback in list(self._free.queue):
            readback.staging = None

    @property
    def _in_callback(self) -> bool:
        return hasattr(self._thread, "own")

    def _wait_for_room(self) -> None:
        """Block while the queue is full.

        Ctrl-C while the lock is held could leave it locked for ever, so it is handled only between short waits.
        """
        while len(self._pending) >= MAX_PENDING:
            with uninterrupted(), self._changed:
                self._changed.wait_for(lambda: len(self._pending) < MAX_PENDING, _UNINTERRUPTED_SECONDS)

    def _enqueue(self, future: Future[Any], start_run: StartRun) -> None:
        with uninterrupted(), self._changed:
            try:
                self._launcher.submit(self._launch, future, start_run)
            except RuntimeError:
                raise Error("the session is closed, or Python is exiting") from None
            self._pending.add(future)

    def _launch(self, future: Future[Any], start_run: StartRun) -> None:
        readback = self._free.get()
        launched: Future[Callable[[], Any]] = Future()
        if future.set_running_or_notify_cancel():
            try:
                outputs, complete = start_run()
                collect = readback.start(outputs)
                launched.set_result(lambda: complete(collect))
            except BaseException as error:  # noqa: BLE001
                launched.set_exception(error)
        try:
            self._finisher.submit(self._finish, future, launched, readback)
        except RuntimeError:  # The executor refuses work once it is closed, or when Python is exiting.
            self._finish(future, launched, readback)

    def _finish(self, future: Future[Any], launched: Future[Callable[[], Any]], readback: _Readback) -> None:
        try:
            try:
                result = launched.result()() if launched.done() else None
            finally:
                self._free.put(readback)
                with self._changed:
                    self._pending.discard(future)
                    self._changed.notify_all()
        except BaseException as error:  # noqa: BLE001
            future.set_exception(error)
        else:
            if launched.done():
                future.set_result(result)
