"""Threads that only save time."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def fulfil(future: "Future[T]", function: Callable[..., T], /, *arguments: Any, **options: Any) -> None:
    """Call a function, and give the future its result or its error."""
    try:
        future.set_result(function(*arguments, **options))
    except Exception as error:  # noqa: BLE001 - whoever asks for the result gets it
        future.set_exception(error)


class Workers(ThreadPoolExecutor):
    """Python closes its pools when the main thread ends. Threads that go on then do the work themselves."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> "Future[T]":
        try:
            return super().submit(function, *arguments, **options)
        except RuntimeError:
            future: Future[T] = Future()
            fulfil(future, function, *arguments, **options)
            return future
