"""Worker threads for work that the calling thread could also do, only more slowly."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


def fulfil(future: "Future[T]", function: Callable[..., T], /, *arguments: Any, **options: Any) -> None:
    """Call a function, and give the future its result or its error."""
    try:
        future.set_result(function(*arguments, **options))
    except Exception as error:  # noqa: BLE001 - `future.result()` raises it
        future.set_exception(error)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C until the block ends.

    A thread pool that is interrupted while it starts a thread loses track of that thread, and Python then never exits.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


class Workers(ThreadPoolExecutor):
    """A thread pool that runs a task in the calling thread if it cannot be submitted.

    Python shuts its pools down when the main thread ends, but other threads may still submit work after that.
    """

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> "Future[T]":
        try:
            with uninterrupted():
                return super().submit(function, *arguments, **options)
        except RuntimeError:
            future: Future[T] = Future()
            fulfil(future, function, *arguments, **options)
            return future
