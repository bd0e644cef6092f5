"""Tensors that grow in place, such as a decoder's keys and values, and the copies that bring a resident into a plan."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from vkinfer.compiler.codegen.inplace import Geometry
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape, dense_strides
from vkinfer.core.symbolic import is_symbolic, upper_bound
from vkinfer.gpu import Buffer, Copy, Span
from vkinfer.ops.creation import Concat
from vkinfer.ops.kv_cache import CompactKV
from vkinfer.runtime.memory.device_array import Allocation, DeviceArray

MAX_RUNS = 4096
"""Of one resident's copy. Each costs a few microseconds, so past this a kernel should do it."""


class GrowingKVCache(NamedTuple):
    """The operand at `place`, which a call extends along one axis. `whole` is the most that it can become."""

    place: int
    whole: Geometry

    def claim(
        self, past: DeviceArray, shape: Shape, copies: list[Copy], *, appends: bool
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return the storage in which `past` will grow to `shape`, and the tensor that it then is.

        That shares the buffer of `past` if the call only `appends`, there is room, and nothing has grown there already.
        Otherwise it has a new one, which `copies` must fill.
        """
        allocation, strides = past.allocation, self.whole.strides
        fits = past.strides == strides and allocation.size == self.whole.size and not past.offset
        if appends and fits and allocation.ends.pop(past.geometry, False):
            allocation = allocation.lazy_copy()
        else:
            allocation = Allocation(past.device, past.dtype, self.whole.size)
            copies += copies_of(past, allocation.buffer, strides)
        allocation.version = object()
        return DeviceArray(allocation, self.whole.shape, strides), DeviceArray(allocation, shape, strides)


def extended(value: Value) -> Value | None:
    """Return the input that `value` extends along its only axis that varies."""
    if isinstance(value.op, CompactKV):
        value = value.inputs[0]
    if not isinstance(value.op, Concat) or value.inputs[0].op is not None:
        return None
    past = value.inputs[0]
    return past if [axis for axis, size in enumerate(past.shape) if is_symbolic(size)] == [value.op.axis] else None


def room_for(value: Value) -> Geometry:
    """Return the row-major storage that holds a value at its largest."""
    shape = tuple(map(upper_bound, value.shape))
    return Geometry(value.dtype, shape, dense_strides(shape), 0, math.prod(shape))


def _outer_axes(shape: Shape, *layouts: Shape) -> int:
    """Count the axes outside the longest runs that are consecutive in all layouts."""
    axes, run = len(shape), 1
    while axes and (shape[axes - 1] == 1 or all(strides[axes - 1] == run for strides in layouts)):
        axes -= 1
        run *= shape[axes]
    return axes


def can_copy(source: DeviceArray) -> bool:
    """Tell whether a resident lies in few enough runs for `copies_of`."""
    return math.prod(source.shape[: _outer_axes(source.shape, source.strides)]) <= MAX_RUNS


def copies_of(source: DeviceArray, target: Buffer, strides: Sequence[int]) -> list[Copy]:
    """Return the copies that lay a resident out in a buffer with these strides."""
    shape, itemsize = source.shape, source.dtype.itemsize
    axes = _outer_axes(shape, source.strides, tuple(strides))
    nbytes = math.prod(shape[axes:]) * itemsize
    copies = []
    for index in product(*map(range, shape[:axes])):
        start, end = (sum(i * stride for i, stride in zip(index, s, strict=False)) for s in (source.strides, strides))
        origin = Span(source.allocation.buffer, (source.offset + start) * itemsize, nbytes)
        copies.append(Copy(origin, Span(target, end * itemsize, nbytes)))
    return copies
