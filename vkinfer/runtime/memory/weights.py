"""Constants on the device. Each is computed and uploaded once, and shared by every plan that reads it."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from weakref import WeakValueDictionary

import numpy as np

from vkinfer.core.dtypes import FLOAT16, Array, DType
from vkinfer.core.errors import OutOfMemoryError
from vkinfer.core.graph import digest
from vkinfer.core.stored import release
from vkinfer.core.workers import Workers
from vkinfer.gpu import Buffer, Device, Span
from vkinfer.kernels.base.storage import Storage
from vkinfer.runtime.memory.repacking import repack, whole_matrices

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
    try:
        array = storage.constant.numpy()
        return None if storage.narrowed and not _fits_float16(array) else _row_major(array, storage.stored_dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"the host is out of memory: {error}") from error


def _all_contents(storages: Iterable[Storage], pool: Workers) -> Iterator[tuple[Storage, Array | None]]:
    """Compute the contents of each storage. Large ones go to threads, a few at a time."""
    ordered = sorted(storages, key=lambda storage: -storage.size)
    is_little = sum(storage.size for storage in ordered) < _MIN_ELEMENTS_FOR_POOL
    pending: deque[tuple[Storage, Future[Array | None]]] = deque()
    for storage in ordered:
        if is_little or storage.size < _MIN_ELEMENTS_FOR_THREAD:
            yield storage, _contents(storage)
        else:
            pending.append((storage, pool.submit(_contents, storage)))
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
        if missing:
            found |= self._upload(missing)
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

    def _upload(self, storages: Sequence[Storage]) -> dict[Storage, Buffer]:
        device, matrices = self._device, whole_matrices(storages)
        buffers = dict(zip(storages, device.allocate_together([x.nbytes for x in storages]), strict=True))
        repacked = {storage for pair in matrices.values() for storage in pair}
        with Workers(_WORKERS, "vkinfer-weights") as pool:
            if matrices:
                repack(device, {source: [buffers[x] for x in pair] for source, pair in matrices.items()}, pool)
            for storage, contents in _all_contents((x for x in storages if x not in repacked), pool):
                if contents is None:
                    del buffers[storage]
                else:
                    device.upload(Span(buffers[storage], 0, storage.nbytes), contents)
        for storage, buffer in buffers.items():
            self._buffers[self._key(storage)] = buffer
            self.uploaded_bytes += buffer.size
            device.stats.uploads.add(storage.size * storage.stored_dtype.itemsize)
        return buffers
