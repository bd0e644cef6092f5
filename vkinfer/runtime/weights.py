"""Constants on the device. Each is computed and uploaded once, and shared by every plan that reads it."""

import os
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np

from vkinfer.core.dtypes import FLOAT16, Array
from vkinfer.core.graph import digest
from vkinfer.gpu import Buffer, Device, Span
from vkinfer.kernels.storage import Storage

_WORKERS = min(os.cpu_count() or 1, 8)
_WORTH_A_THREAD = 1 << 15


def _contents(storage: Storage) -> Array:
    assert storage.constant is not None
    array = storage.constant.numpy()
    if not storage.narrowed:
        return np.ascontiguousarray(array)
    largest = np.finfo(FLOAT16).max
    if not -largest <= array.min() <= array.max() <= largest:
        array = np.where(np.isfinite(array), array.clip(-largest, largest), array)
    return np.ascontiguousarray(array.astype(FLOAT16))


class Weights:
    """Finds or uploads constants. A buffer lives as long as a plan holds it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: WeakValueDictionary[tuple[bytes, bool], Buffer] = WeakValueDictionary()

    def fetch(self, storages: Iterable[Storage]) -> dict[Storage, Buffer]:
        """Return the buffer of each constant. Large ones are repacked in threads, a few at a time."""
        found: dict[Storage, Buffer] = {}
        pending: deque[tuple[Storage, Future[Array]]] = deque()
        with ThreadPoolExecutor(_WORKERS, "vkinfer-weights") as pool:
            for storage in storages:
                buffer = self._buffers.get(self._key(storage))
                if buffer is not None:
                    found[storage] = buffer
                elif storage.size < _WORTH_A_THREAD:
                    found[storage] = self._upload(storage, _contents(storage))
                else:
                    pending.append((storage, pool.submit(_contents, storage)))
                if len(pending) > _WORKERS:
                    oldest, contents = pending.popleft()
                    found[oldest] = self._upload(oldest, contents.result())
            for storage, contents in pending:
                found[storage] = self._upload(storage, contents.result())
        return found

    @staticmethod
    def _key(storage: Storage) -> tuple[bytes, bool]:
        assert storage.constant is not None
        return digest(storage.constant), storage.narrowed

    def _upload(self, storage: Storage, contents: Array) -> Buffer:
        buffer = self._device.allocate(storage.nbytes)
        self._device.upload(Span(buffer, 0, buffer.size), contents)
        self._buffers[self._key(storage)] = buffer
        return buffer
