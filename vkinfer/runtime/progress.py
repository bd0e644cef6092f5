"""A progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

WIDTH = 30


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of steps done. The bar is wiped at the end, however that comes."""
    stream = sys.stderr
    if stream is None or not stream.isatty():
        yield lambda done: None
        return

    def line(done: int) -> str:
        return f"{title} [{'#' * (WIDTH * done // total):.<{WIDTH}}] {done}/{total}"

    def show(done: int) -> None:
        print(f"\r{line(done)}", end="", file=stream, flush=True)

    show(0)
    try:
        yield show
    finally:
        print(f"\r{' ' * len(line(total))}\r", end="", file=stream, flush=True)
