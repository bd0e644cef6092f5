"""A progress bar on standard error, if that is a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

WIDTH = 30
REDRAWS_PER_SECOND = 10


@contextmanager
def progress_bar(title: str, total: int, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of steps done. The bar is erased at the end, even after an error."""
    stream = sys.stderr
    if not shown or stream is None or not stream.isatty():
        yield lambda done: None
        return

    latest: tuple[int, int] | None = None

    def line(done: int) -> str:
        return f"{title} [{'#' * (WIDTH * done // total):.<{WIDTH}}] {done}/{total}"

    def show(done: int) -> None:
        nonlocal latest
        # A step may take less time than writing to a terminal, so redraws are limited.
        state = (WIDTH * done // total, int(time.monotonic() * REDRAWS_PER_SECOND))
        if state != latest:
            latest = state
            print(f"\r{line(done)}", end="", file=stream, flush=True)

    show(0)
    try:
        yield show
    finally:
        print(f"\r{' ' * len(line(total))}\r", end="", file=stream, flush=True)
