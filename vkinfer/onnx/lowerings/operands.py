"""Checks and conversions of operands that several groups of lowerings share."""

from collections.abc import Collection

from vkinfer import ops
from vkinfer.core.dtypes import STRING, Array, DType, is_integer
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.core.symbolic import as_symint, is_symbolic
from vkinfer.ops import Value


def blank(dtype: DType) -> Value:
    """Return the default fill value of `dtype`: zero, false or the empty string."""
    return ops.constant("" if dtype == STRING else 0, dtype)


def selector_for(data: Value, selector: Value) -> Value:
    """Return the indices or mask `selector`. If `data` holds strings, which stay on the host, read it back first."""
    return ops.constant(selector.numpy()) if data.dtype == STRING else selector


def scalar(x: Value, name: str) -> Value:
    """Return the only element of `x`. Exporters often write a scalar as a vector of one."""
    if x.size != 1:
        raise ShapeError(f"{name} must be a scalar, not of shape {list(x.shape)}")
    return ops.reshape(x, ())


def integers(contents: Array, name: str) -> list[int]:
    """Convert an input that lists sizes or axes into a list of integers, which may be symbolic."""
    if contents.size and not is_integer(contents.dtype) and not any(map(is_symbolic, contents.flat)):
        raise ShapeError(f"{name} has dtype {contents.dtype}, not an integer type")
    if contents.ndim > 1:
        raise ShapeError(f"{name} must be a vector, not of shape {list(contents.shape)}")
    return [as_symint(number) for number in contents.reshape(-1)]


def per_channel(values: Value, x: Value, name: str) -> Value:
    """Shape one value for each channel so that it broadcasts against `x`, which is [batch, channels, ...]."""
    if values.size != x.shape[1]:
        raise ShapeError(f"{name} has shape {list(values.shape)}, but there are {x.shape[1]} channels")
    return ops.reshape(values, (x.shape[1], *[1] * (x.rank - 2)))


def check_choice(name: str, given: object, allowed: Collection[object]) -> None:
    """Refuse an attribute whose value the operator does not define."""
    if given not in allowed:
        raise ModelError(f"{name} is {given!r}, but must be one of {', '.join(map(repr, allowed))}")
