"""Threads that only save time."""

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
    except Exception as error:  # noqa: BLE001 - whoever asks for the result gets it
        future.set_exception(error)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back. A pool that is interrupted as it starts a thread forgets it, and Python never exits."""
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
    """Python closes its pools when the main thread ends. Threads that go on then do the work themselves."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> "Future[T]":
        try:
            with uninterrupted():
                return super().submit(function, *arguments, **options)
        except RuntimeError:
            future: Future[T] = Future()
            fulfil(future, function, *arguments, **options)
            return future
