"""Runs whose callers do not wait for them.

One thread launches each call with its results kept on the device, and queues their copy to staging memory right
behind it. Another waits for the copies in order and completes the futures. So while the device computes one frame,
the next is being fed and the one before read.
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
"""Frames that are launched and not yet read."""
MAX_PENDING = 8
"""Unfinished runs, at which a caller who may wait does."""
_DEAF_SECONDS = 0.05

StartRun: TypeAlias = Callable[[], tuple[Sequence[AnyArray], Callable[[Callable[[], list[Array]]], Any]]]
"""Starts a call. Returns its outputs, and what makes the future's result, given a way to wait for their contents."""


def _fail(error: Exception) -> NoReturn:
    raise error


class _Readback:
    """The staging memory of one frame in flight."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.staging: Buffer | None = None

    def start(self, outputs: Sequence[AnyArray]) -> Callable[[], list[Array]]:
        """Queue the copies, and return a function that waits for them. The residents may die at once."""
        spans = {place: x.span for place, x in enumerate(outputs) if isinstance(x, DeviceArray) and x.size}
        needed = sum(round_up(span.size, ALIGNMENT) for span in spans.values())
        staging = self.staging
        if staging is None or not needed <= staging.size <= 4 * needed:
            staging = self.staging = self._device.allocate_staging(needed, readback=True)
        memory = staging.mapped
        assert memory is not None
        arrays, copies, offset = [], [], 0
        for place, output in enumerate(outputs):
            if not isinstance(output, DeviceArray):
                arrays.append(output)
            elif place not in spans:
                arrays.append(np.empty(output.shape, output.dtype))
            else:
                copies.append(Copy(spans[place], Span(staging, offset, spans[place].size)))
                arrays.append(output.within(memory[offset:]))
                offset += round_up(spans[place].size, ALIGNMENT)
        work = self._device.copy(copies)
        pending_errors = [
            pending_error
            for x in outputs
            if isinstance(x, DeviceArray)
            for pending_error in x.allocation.pending_errors
        ]

        def collect() -> list[Array]:
            work.wait()
            raise_pending(pending_errors)
            self._device.stats.downloads.add(offset, len(copies))
            return [copy_into(np.empty(x.shape, x.dtype), x) if place in spans else x for place, x in enumerate(arrays)]

        return collect


class Background:
    """Runs calls in the order of their submission. Its threads start with the first, and end when it is dropped."""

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
        """Queue what `prepare` returns, with `wait` once there is room. Every error goes to the future."""
        try:
            self._device.queue.require_usable()  # A forked child has none of the threads.
            if wait and not self._in_callback:
                self._wait_for_room()
            try:
                launch = prepare()
            except Exception as error:  # noqa: BLE001
                launch = functools.partial(_fail, error)  # In its turn, so that no callback runs on this thread.
            self._enqueue(future, launch)
        except Error as error:
            future.set_exception(error)

    def close(self) -> None:
        """Refuse new calls, and finish the others. A future's callback cannot wait for those behind it."""
        for executor in (self._launcher, self._finisher):
            executor.shutdown(wait=not self._in_callback)
        for readback in list(self._free.queue):
            readback.staging = None

    @property
    def _in_callback(self) -> bool:
        return hasattr(self._thread, "own")

    def _wait_for_room(self) -> None:
        """Ctrl-C must not strike while the lock is held, or nothing may release it. It is heard between short waits."""
        while len(self._pending) >= MAX_PENDING:
            with uninterrupted(), self._changed:
                self._changed.wait_for(lambda: len(self._pending) < MAX_PENDING, _DEAF_SECONDS)

    def _enqueue(self, future: Future[Any], launch: StartRun) -> None:
        with uninterrupted(), self._changed:
            try:
                self._launcher.submit(self._launch, future, launch)
            except RuntimeError:
                raise Error("the session is closed, or Python is exiting") from None
            self._pending.add(future)

    def _launch(self, future: Future[Any], launch: StartRun) -> None:
        readback = self._free.get()
        launched: Future[Callable[[], Any]] = Future()
        if future.set_running_or_notify_cancel():
            try:
                outputs, complete = launch()
                collect = readback.start(outputs)
                launched.set_result(lambda: complete(collect))
            except BaseException as error:  # noqa: BLE001
                launched.set_exception(error)
        try:
            self._finisher.submit(self._finish, future, launched, readback)
        except RuntimeError:  # It takes no more work once it is closed, or Python is exiting.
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
