"""Checks the limits on loop iterations before a loop is unrolled by tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from vkinfer.core.errors import UnsupportedError
from vkinfer.onnx.ir.limits import MAX_ITERATIONS, MAX_NESTED_ITERATIONS

_ENCLOSING: ContextVar[int] = ContextVar("enclosing iterations", default=1)


def check_iterations(count: int) -> None:
    """Refuse a loop that has too many iterations, alone or multiplied by those of the enclosing loops."""
    if count > MAX_ITERATIONS:
        raise UnsupportedError(f"it runs for more than the limit of {MAX_ITERATIONS} iterations")
    if count * _ENCLOSING.get() > MAX_NESTED_ITERATIONS:
        raise UnsupportedError(
            f"its {count} iterations are repeated {_ENCLOSING.get()} times, "
            f"which is more than the limit of {MAX_NESTED_ITERATIONS} in all"
        )


@contextmanager
def unrolling(count: int) -> Iterator[None]:
    """Check a loop whose body may contain other loops. Within the block, their counts are multiplied by `count`."""
    check_iterations(count)
    token = _ENCLOSING.set(_ENCLOSING.get() * count)
    try:
        yield
    finally:
        _ENCLOSING.reset(token)
