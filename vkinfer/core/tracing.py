"""The context in which a graph is being traced."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from vkinfer.core.errors import Error

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    from vkinfer.core.dtypes import Array

V = TypeVar("V")


class Tracer(Protocol[V]):
    """What traced code may ask of the runtime.

    `V` is always `core.graph.Value`. It is a type parameter because that module imports this one.
    """

    live: list[Callable[[], Iterable[V]]]
    """A stack of callables that list the values still needed. A graph break keeps these on the device. Any other value
    is computed again if it is used after the break."""

    def read(self, value: V) -> Array:
        """Return the contents of a value that depends on the inputs. The plan is then valid only for those contents."""

    def seed(self) -> V:
        """Return two uint32 words that are drawn anew for every run, and differ from those of every other call."""

    def progress(self) -> tuple[V, int]:
        """Return the number of earlier runs as two uint32 words, and how often this node has asked in this run."""


TRACER: ContextVar[Tracer[Any] | None] = ContextVar("tracer", default=None)

ORIGIN: ContextVar[str] = ContextVar("origin", default="")
"""The name of the model's node that is being lowered. New values record it, for errors and profiles."""

FUSING: ContextVar[bool] = ContextVar("fusing", default=False)
"""Whether the compiler will fuse the traced graph. If so, a lowering may emit a fused primitive directly."""


def current_tracer() -> Tracer[Any]:
    """Return the tracer of this thread."""
    tracer = TRACER.get()
    if tracer is None:
        raise Error("the contents of a computed value are only known while a model is being traced")
    return tracer


@contextmanager
def keeping(values: Callable[[], Iterable[object]]) -> Iterator[None]:
    """Keep `values()` on the device across any graph break within the block, so that they are not computed twice."""
    tracer = TRACER.get()
    live = [] if tracer is None else tracer.live
    live.append(values)
    try:
        yield
    finally:
        live.pop()
