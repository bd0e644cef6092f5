"""The context in which a graph is being traced."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from vkinfer.core.errors import Error

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from vkinfer.core.dtypes import Array
    from vkinfer.core.graph import Value


class Tracer(Protocol):
    """What traced code may ask of the runtime."""

    live: list[Callable[[], Iterable[Value]]]
    """A stack of callables that list the values still needed. At a cut these are kept, and others recomputed."""

    def read(self, value: Value) -> Array:
        """Return the contents of a value that depends on the inputs. The plan then holds for those contents only."""

    def seed(self) -> Value:
        """Return two uint32 words that are drawn anew for every run, and differ from those of every other call."""

    def progress(self) -> tuple[Value, int]:
        """Return the number of earlier runs as two uint32 words, and how often this node has asked in this run."""


TRACER: ContextVar[Tracer | None] = ContextVar("tracer", default=None)

ORIGIN: ContextVar[str] = ContextVar("origin", default="")
"""Names the model's node that is being lowered. New values remember it, for errors and profiles."""

FUSING: ContextVar[bool] = ContextVar("fusing", default=False)
"""Whether the compiler will fuse what is traced, so that a trace may make the fused form at once."""


def current_tracer() -> Tracer:
    """Return the tracer of this thread."""
    tracer = TRACER.get()
    if tracer is None:
        raise Error("the contents of a computed value are only known while a model is being traced")
    return tracer


@contextmanager
def keeping(values: Callable[[], Iterable[Value]]) -> Iterator[None]:
    """Keep `values()` on the device across any cut within the block, so that they are not computed twice."""
    tracer = TRACER.get()
    live = [] if tracer is None else tracer.live
    live.append(values)
    try:
        yield
    finally:
        live.pop()
