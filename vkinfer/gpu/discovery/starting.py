"""Runs calls that start a driver in daemon threads, with a time limit, since a broken driver may never return."""

import atexit
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, Generic, TypeVar

from vkinfer.core.errors import DeviceTimeoutError
from vkinfer.core.workers import fulfil
from vkinfer.gpu.settings import positive_setting
from vkinfer.gpu.vulkan.api import refuse_forked_child, vk

T = TypeVar("T")

_SLICE_SECONDS = 0.1
"""On Windows, Ctrl-C does not end a wait for a lock."""

_unfinished: "set[DriverCall[Any]]" = set()


def open_timeout() -> float:
    return positive_setting("VKINFER_OPEN_TIMEOUT", 30.0)


class DriverCall(Generic[T]):
    """Calls `function` in the background."""

    def __init__(self, function: Callable[[], T]) -> None:
        refuse_forked_child()
        self._seconds = open_timeout()
        self._future: Future[T] = Future()
        self.given_up = False
        _unfinished.add(self)
        self._future.add_done_callback(lambda _: _unfinished.discard(self))
        try:
            threading.Thread(target=fulfil, args=(self._future, function), name="vkinfer-open", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            fulfil(self._future, function)

    def finishes(self) -> bool:
        """Wait up to the time limit, and tell whether the call has finished."""
        deadline = time.monotonic() + self._seconds
        self.given_up = True  # Set first, so that `_at_exit` does not wait again after a timeout or Ctrl-C.
        while not self._future.done() and (left := deadline - time.monotonic()) > 0:
            wait([self._future], min(left, _SLICE_SECONDS))
        return self._future.done()

    def result(self) -> T:
        if not self.finishes():
            raise DeviceTimeoutError(
                f"A Vulkan driver did not start within {self._seconds:g} s. `vkinfer devices` names it, and says how "
                "to do without it. If it is only slow, raise VKINFER_OPEN_TIMEOUT (seconds)."
            )
        return self._future.result()


@atexit.register
def _at_exit() -> None:
    """Wait for drivers that are still starting, since unloading one can crash.

    That happens when a program ends at once, such as after an error in its model.
    """
    if not vk.forked and all(not call.given_up and call.finishes() for call in _unfinished.copy()):
        return
    # Libraries' destructors would wait for a lock that the stuck driver holds, or for threads that a fork left behind.
    # This skips them, after Python's own cleanup and with the program's exit status.
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.fflush(None)
        libc.on_exit(libc._exit, None)
