"""Applies functions of values to tensors' data: at once on the device, or to the trace if there is one."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from vkinfer.core.dtypes import Array
from vkinfer.core.errors import InputError
from vkinfer.core.graph import Value, constant
from vkinfer.gpu import Device, Selector, open_device
from vkinfer.gpu.discovery.selection import requested_device
from vkinfer.runtime import DeviceArray, Engine, TracedFunction
from vkinfer.tensors.host import as_shape
from vkinfer.tensors.traced import TRACE, Traced

Data: TypeAlias = DeviceArray | Traced
Source: TypeAlias = Data | Array
"""An array is uploaded for the one call. One without axes is a constant of the plan."""

_chosen: dict[tuple[type, Hashable], Device] = {}


def device_for(selector: Selector) -> Device:
    """Return the device of the trace, or else the one that a session would choose."""
    if trace := TRACE.get():
        return trace.device
    wanted = requested_device() if selector is None else selector
    key = (type(wanted), str(wanted))
    if key not in _chosen or _chosen[key].lost:
        _chosen[key] = open_device(wanted)
    return _chosen[key]


def _apply(inputs: list[Value], call: Any) -> tuple[list[Value], None]:
    function, arguments, numbers = call
    for place, dtype, contents in numbers:
        inputs.insert(place, constant(np.frombuffer(contents, dtype).reshape(())))
    result = function(*inputs, *arguments)
    as_shape(result.shape)
    return [result], None


@functools.cache
def _eager(device: Device) -> TracedFunction:
    return TracedFunction(Engine(device), _apply, provisional_plans=False)


def _run(
    device: Device, function: Any, sources: Sequence[Any], arguments: Hashable, into: Sequence[DeviceArray]
) -> DeviceArray:
    operands, numbers = [], []
    for place, source in enumerate(sources):
        if source.shape or isinstance(source, DeviceArray):
            operands.append(source)
        else:
            numbers.append((place, source.dtype, source.tobytes()))
    result: DeviceArray = _eager(device)(operands, (function, arguments, tuple(numbers)), keep=True, into=into)[0][0]
    return result


def values_of(sources: Sequence[Any]) -> list[Value]:
    """Return what the sources hold at this point of a trace."""
    return [source.read() if isinstance(source, Traced) else constant(source.copy()) for source in sources]


def compute(
    function: Callable[..., Value], sources: Sequence[Source], *arguments: Hashable, device: Device | None = None
) -> Data:
    """Return `function(*sources, *arguments)` in storage of its own. The function and arguments select the plan."""
    if trace := TRACE.get():
        return trace.holding(function(*values_of(sources), *arguments))
    device = device or next(source.device for source in sources if isinstance(source, DeviceArray))
    return _run(device, function, sources, arguments, ())


def require_writable(target: Data) -> None:
    """Refuse a view that shows one element in several places."""
    if 0 not in target.shape and any(n > 1 and not step for n, step in zip(target.shape, target.strides, strict=True)):
        raise InputError("a broadcast view is read-only: write to a copy() of it")


def write(target: Data, function: Callable[..., Value], sources: Sequence[Source], *arguments: Hashable) -> None:
    """Put `function(*sources, *arguments)` into `target`, which may overlap the sources."""
    require_writable(target)
    if isinstance(target, Traced):
        target.write(function(*values_of(sources), *arguments))
    else:
        _run(target.device, function, sources, arguments, [target])


def _same(x: Value) -> Value:
    return x


def copied(data: Data) -> Data:
    """Return a row-major copy."""
    return compute(_same, [data])


def stored(array: Array, device: Device) -> Data:
    """Return a copy of an array on a device."""
    trace = TRACE.get()
    return trace.holding(constant(array.copy())) if trace else DeviceArray.upload(device, array)
