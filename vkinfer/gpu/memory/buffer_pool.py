"""Keeps the buffers of freed tensors, to reuse them for later tensors of the same size."""

import bisect
import threading
from collections import deque

from vkinfer.gpu.memory.allocator import Buffer


class BufferPool:
    """A pooled buffer may still be used by work in flight. Reusing it is safe, since the queue runs work in order."""

    def __init__(self, max_bytes: int) -> None:
        self.returned: deque[Buffer] = deque()
        """Buffers that have yet to be sorted into the pool. Finalisers append here, since they may take no lock."""
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._by_size: dict[int, list[tuple[int, int, Buffer]]] = {}
        """Each list is sorted by address: by block, and then by offset in the block."""
        self._nbytes = 0

    def __bool__(self) -> bool:
        return bool(self._by_size or self.returned)

    def take(self, size: int) -> Buffer | None:
        """Remove and return a buffer of this size, or None.

        It is the one with the lowest address, so that a loop gets the same buffers in each iteration and reuses its
        recordings.
        """
        with self._lock:
            while self.returned:
                buffer = self.returned.popleft()
                # In this order, Ctrl-C cannot leave an empty list, or count a buffer that is not there.
                same_size = self._by_size.get(buffer.size, [])
                bisect.insort(same_size, (id(buffer.block), buffer.start, buffer))
                if buffer.size in self._by_size:
                    del self._by_size[buffer.size]
                self._by_size[buffer.size] = same_size
                self._nbytes += buffer.size
            found = self._remove(size) if size in self._by_size else None
            while self._nbytes > self._max_bytes:
                self._remove(next(iter(self._by_size)))
            return found

    def release(self) -> None:
        """Free all pooled buffers."""
        with self._lock:
            self.returned.clear()
            self._by_size, self._nbytes = {}, 0

    def _remove(self, size: int) -> Buffer:
        same_size = self._by_size[size]
        buffer = same_size[0][-1]
        del same_size[0]
        if not same_size:
            del self._by_size[size]
        self._nbytes -= size
        return buffer
