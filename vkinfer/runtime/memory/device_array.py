"""Tensors that stay on the device between calls."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from vkinfer.compiler.codegen.inplace import Geometry
from vkinfer.core.dtypes import Array, DType
from vkinfer.core.errors import ShapeError
from vkinfer.core.shapes import Shape, dense_strides
from vkinfer.core.traits import ALIGNMENT
from vkinfer.gpu import Copy, Device, Span
from vkinfer.kernels.base.storage import Storage, View
from vkinfer.runtime.errors.pending import PendingError, raise_pending

if TYPE_CHECKING:
    from collections.abc import Sequence


class _Lease:
    """A buffer for `size` elements. When the last reference goes, it becomes a spare."""

    __slots__ = ("buffer", "device")

    def __init__(self, device: Device, dtype: DType, size: int) -> None:
        self.device = device
        nbytes = Storage(dtype, size).nbytes
        self.buffer = device.buffer_pool.take(nbytes) or device.allocate(nbytes)
        device.stats.live[id(self)] = size * dtype.itemsize, self.buffer

    def __del__(self) -> None:
        if self.device.stats.live.pop(id(self), None) is not None:
            self.device.buffer_pool.returned.append(self.buffer)


class Allocation:
    """`size` elements on a device. All views of it see each other's writes, and nothing else does."""

    __slots__ = ("_lease", "_shared", "buffer", "device", "dtype", "ends", "pending_errors", "size", "version")

    def __init__(self, device: Device, dtype: DType, size: int, lease: _Lease | None = None) -> None:
        self.device = device
        self.dtype = dtype
        self.size = size
        self.ends: dict[Geometry, bool] = {}
        """The view that may grow in place, if there is one. Whoever pops it has the room beyond it."""
        self.version = object()
        """Replaced by whoever writes in place, so that a copy of the contents is known to be current."""
        self.pending_errors: tuple[PendingError, ...] = ()
        """Runs that did not wait, and whose faults would make the contents wrong."""
        self._shared = lease is not None
        self._lease = lease or _Lease(device, dtype, size)
        self.buffer = self._lease.buffer

    def lazy_copy(self) -> Allocation:
        """Return an allocation with the same contents. The two share a buffer until either is written."""
        self._shared = True
        other = Allocation(self.device, self.dtype, self.size, self._lease)
        other.version, other.pending_errors = self.version, self.pending_errors
        return other

    def prepare_write(self) -> None:
        """Call before writing in place. A buffer that has been shared is exchanged for a copy."""
        if self._shared:
            lease, nbytes = _Lease(self.device, self.dtype, self.size), self.size * self.dtype.itemsize
            self.device.copy([Copy(Span(self.buffer, 0, nbytes), Span(lease.buffer, 0, nbytes))])
            self._lease, self.buffer, self._shared = lease, lease.buffer, False
        self.version = object()


@lru_cache(maxsize=4096)
def _run(dtype: DType, shape: Shape, strides: Shape, offset: int, size: int) -> tuple[Geometry, int]:
    """Return a view's place in the least run that can be bound, and the run's first byte.

    So slices that differ only in where they start can share a plan.
    """
    if 0 in shape:
        return Geometry(dtype, shape, dense_strides(shape), 0, 0), 0
    low, high = View(Storage(dtype, size), shape, strides, offset).bounds
    if low < 0 or high > size:
        raise ShapeError(f"a view of elements {low} to {high} does not fit a storage of {size}")
    first = low - low % (ALIGNMENT // dtype.itemsize)
    # A kernel may write past the end of a run, into what it takes for padding. One more element forbids that.
    return Geometry(dtype, shape, strides, offset - first, min(high + 1, size) - first), first * dtype.itemsize


class DeviceArray:
    """A strided view of an allocation, which it keeps alive. Strides and offset count elements."""

    __slots__ = ("allocation", "dtype", "geometry", "offset", "shape", "start", "strides")

    def __init__(self, allocation: Allocation, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.allocation = allocation
        self.dtype = allocation.dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.geometry, self.start = _run(self.dtype, shape, strides, offset, allocation.size)

    @staticmethod
    def empty(device: Device, dtype: DType, shape: Sequence[int]) -> DeviceArray:
        """Return a row-major tensor with undefined contents."""
        return DeviceArray(Allocation(device, dtype, math.prod(shape)), tuple(shape), dense_strides(shape))

    @staticmethod
    def upload(device: Device, array: Array) -> DeviceArray:
        """Return a row-major copy of an array."""
        device.queue.require_usable()
        device_array = DeviceArray.empty(device, array.dtype, array.shape)
        device.upload(Span(device_array.allocation.buffer, 0, array.nbytes), array)
        device.stats.uploads.add(array.nbytes)
        return device_array

    @property
    def device(self) -> Device:
        return self.allocation.device

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def viewed(self, shape: Shape, strides: Shape, offset: int) -> DeviceArray:
        """Return other elements of the same allocation."""
        return DeviceArray(self.allocation, shape, strides, offset)

    def lazy_copy(self) -> DeviceArray:
        """Return the same elements, which are copied only when either side is written."""
        return DeviceArray(self.allocation.lazy_copy(), self.shape, self.strides, self.offset)

    def numpy(self) -> Array:
        """Return a row-major copy, as all earlier calls leave it. The gaps between the elements are read too."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        data = self.device.download(self.span)
        self.device.stats.downloads.add(data.size)
        raise_pending(self.allocation.pending_errors)
        array = self.within(data)
        return array if array.flags.c_contiguous else array.copy()

    @property
    def span(self) -> Span:
        """The bytes from its lowest element to its highest."""
        low, high = (bound * self.dtype.itemsize for bound in self.geometry.view().bounds)
        return Span(self.allocation.buffer, self.start + low, high - low)

    def within(self, data: Array) -> Array:
        """View the elements in a copy of the `span`."""
        itemsize, first = self.dtype.itemsize, self.geometry.offset - self.geometry.view().bounds[0]
        return np.ndarray(self.shape, self.dtype, data, first * itemsize, [step * itemsize for step in self.strides])


AnyArray: TypeAlias = Array | DeviceArray


def on_host(operand: AnyArray) -> Array:
    """Return a copy of an operand's contents."""
    return operand.numpy() if isinstance(operand, DeviceArray) else operand.copy()


class Placement(NamedTuple):
    """Where a call's results go. The residents that it writes follow its operands in one list."""

    keep: bool = False
    """Whether the other results stay on the device."""
    sharing: tuple[tuple[tuple[int, bool], ...], ...] = ()
    """For each written resident: the places in the list that have its allocation, and whether each starts with it."""

    @staticmethod
    def of(operands: Sequence[AnyArray], written: int, *, keep: bool) -> Placement:
        """Describe a call that writes the last `written` of `operands`."""
        if not written:
            return Placement(keep)
        places: dict[Allocation, list[tuple[int, int]]] = {}
        for place, operand in enumerate(operands):
            if isinstance(operand, DeviceArray):
                places.setdefault(operand.allocation, []).append((place, operand.start))
        sharing = [
            tuple([(place, start == target.start) for place, start in places[target.allocation]])
            for target in operands[-written:]
            if isinstance(target, DeviceArray)
        ]
        return Placement(keep, tuple(sharing))
