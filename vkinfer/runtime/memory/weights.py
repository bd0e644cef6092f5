"""Constants on the device. Each is computed and uploaded once, and shared by every plan that reads it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np

from vkinfer.core.dtypes import FLOAT16, Array, DType
from vkinfer.core.errors import OutOfMemoryError
from vkinfer.core.graph import digest
from vkinfer.core.stored import release
from vkinfer.core.workers import Workers
from vkinfer.gpu import Buffer, Device, Span
from vkinfer.kernels.base.storage import Storage
from vkinfer.ops.blocks.source import BlockSource
from vkinfer.runtime.memory.repacking import repack, whole_matrices

T = TypeVar("T")
R = TypeVar("R")

_WORKERS = min(os.cpu_count() or 1, 16)
_MIN_ELEMENTS_FOR_THREAD = 1 << 15
_MIN_ELEMENTS_FOR_POOL = 1 << 20
_STRIP = 64
_MIN_FLOAT16_PEAK = 2.0**-12
"""If a tensor's largest magnitude is below this, float16 keeps too few digits of most of its elements."""


def _row_major(array: Array, dtype: DType) -> Array:
    """Return a row-major array. A transpose is copied in strips, so that the rows it reads stay in the CPU's cache."""
    if array.flags.c_contiguous or array.shape[-1] <= _STRIP or abs(array.strides[-1]) <= _STRIP:
        return array.astype(dtype, order="C", copy=False)
    result = np.empty(array.shape, dtype)
    for start in range(0, array.shape[-1], _STRIP):
        result[..., start : start + _STRIP] = array[..., start : start + _STRIP]
    return result


def _fits_float16(array: Array) -> bool:
    largest = max(-array.min(), array.max())
    if not np.isfinite(largest):
        largest = np.abs(array[np.isfinite(array)]).max(initial=0)
    return bool(largest == 0 or _MIN_FLOAT16_PEAK <= largest <= np.finfo(FLOAT16).max)


def _contents(storage: Storage) -> Array | None:
    """Return the elements as the device stores them, or None if that is as float16 and they do not fit it."""
    assert storage.constant is not None
    array = storage.constant.numpy()
    return None if storage.narrowed and not _fits_float16(array) else _row_major(array, storage.stored_dtype)


def _blocks(source: BlockSource) -> list[Array]:
    return list(source.blocks())


def _computed(function: Callable[[T], R], sizes: Mapping[T, int]) -> Iterator[tuple[T, R]]:
    """Compute something for each item, given its number of elements. Large ones go to threads, a few at a time."""

    def compute(item: T) -> R:
        try:
            return function(item)
        except MemoryError as error:
            raise OutOfMemoryError(f"the host is out of memory: {error}") from error

    if sum(sizes.values()) < _MIN_ELEMENTS_FOR_POOL:
        yield from ((item, compute(item)) for item in sizes)
        return
    pending: deque[tuple[T, Future[R]]] = deque()
    with Workers(_WORKERS, "vkinfer-weights") as pool:
        for item in sorted(sizes, key=lambda item: -sizes[item]):
            if sizes[item] < _MIN_ELEMENTS_FOR_THREAD:
                yield item, compute(item)
            else:
                pending.append((item, pool.submit(compute, item)))
            if len(pending) > 2 * _WORKERS:
                oldest, result = pending.popleft()
                yield oldest, result.result()
        while pending:
            oldest, result = pending.popleft()
            yield oldest, result.result()


class Weights:
    """Finds or uploads constants. A buffer lives as long as a plan holds it."""

    def __init__(self, device: Device) -> None:
        self.uploaded_bytes = 0
        self._device = device
        self._buffers: WeakValueDictionary[tuple[bytes, bool], Buffer] = WeakValueDictionary()

    def fetch(self, storages: Iterable[Storage]) -> dict[Storage, Buffer]:
        """Return the buffer of each constant, leaving out those that should be stored as float16 and do not fit it.

        After the upload, the host's copies are released of any weights that can be read again.
        """
        found: dict[Storage, Buffer] = {}
        missing = []
        for storage in storages:
            buffer = self._buffers.get(self._key(storage))
            if buffer is None:
                missing.append(storage)
            else:
                found[storage] = buffer
        matrices = whole_matrices(missing)
        for source, runs in _computed(_blocks, {source: values.size for source, (values, _) in matrices.items()}):
            buffers = {storage: self._device.allocate(storage.nbytes) for storage in matrices[source]}
            repack(self._device, source.kind, source.packing, runs, *buffers.values())
            found |= {storage: self._keep(storage, buffer, storage.nbytes) for storage, buffer in buffers.items()}
        for storage, contents in _computed(_contents, {x: x.size for x in missing if x not in found}):
            if contents is not None:
                buffer = self._device.allocate(storage.nbytes)
                self._device.upload(Span(buffer, 0, buffer.size), contents)
                found[storage] = self._keep(storage, buffer, contents.nbytes)
        release(storage.constant for storage in missing if storage.constant is not None)
        return found

    def buffers(self) -> list[Buffer]:
        """List the buffers of all uploaded constants. They stay on the device for as long as the list is held."""
        references = self._buffers.valuerefs()  # Unlike `values`, this is safe while another thread uploads.
        return [buffer for reference in references if (buffer := reference()) is not None]

    @staticmethod
    def _key(storage: Storage) -> tuple[bytes, bool]:
        assert storage.constant is not None
        return digest(storage.constant), storage.narrowed

    def _keep(self, storage: Storage, buffer: Buffer, nbytes: int) -> Buffer:
        self._buffers[self._key(storage)] = buffer
        self.uploaded_bytes += buffer.size
        self._device.stats.uploads.add(nbytes)
        return buffer
