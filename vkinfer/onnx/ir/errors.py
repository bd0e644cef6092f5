"""Gives an error the name of the node or tensor at which it arose."""

from typing import NoReturn

from vkinfer.core.errors import Error, ModelError, OutOfMemoryError


def raise_at(place: str, error: Exception) -> NoReturn:
    """Raise `error` as one of vkinfer's, with `place` before its message."""
    prefix = f"{place}: " if place else ""
    if isinstance(error, Error):
        if not str(error).startswith(prefix):
            error.args = (f"{prefix}{error}",)
        raise error
    if isinstance(error, MemoryError):
        raise OutOfMemoryError(f"{prefix}the host is out of memory: {error}") from error
    # Lowerings trust the specification, so a node that breaks it can fail in any way.
    raise ModelError(f"{prefix}it does not fit the specification ({type(error).__name__}: {error})") from error
