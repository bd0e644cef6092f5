"""Buffers whose tensors have died, kept for the next tensors of their size."""

import bisect
import threading
from collections import deque

from vkinfer.gpu.memory.allocator import Buffer


class BufferPool:
    """A spare may still be in flight. That is safe, since the queue orders its next use after its last."""

    def __init__(self, max_bytes: int) -> None:
        self.returned: deque[Buffer] = deque()
        """Finalisers append here, since they may take no lock."""
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._by_size: dict[int, list[tuple[int, int, Buffer]]] = {}
        """In order of their blocks, and of their starts in those."""
        self._nbytes = 0

    def __bool__(self) -> bool:
        return bool(self._by_size or self.returned)

    def take(self, size: int) -> Buffer | None:
        """Return the spare that lies first, so that a loop meets the same buffers in each round."""
        with self._lock:
            while self.returned:
                buffer = self.returned.popleft()
                # In this order, Ctrl-C cannot leave an empty list, or count a buffer that is not there.
                alike = self._by_size.get(buffer.size, [])
                bisect.insort(alike, (id(buffer.block), buffer.start, buffer))
                if buffer.size in self._by_size:
                    del self._by_size[buffer.size]
                self._by_size[buffer.size] = alike
                self._nbytes += buffer.size
            found = self._remove(size) if size in self._by_size else None
            while self._nbytes > self._max_bytes:
                self._remove(next(iter(self._by_size)))
            return found

    def release(self) -> None:
        """Free all spares."""
        with self._lock:
            self.returned.clear()
            self._by_size, self._nbytes = {}, 0

    def _remove(self, size: int) -> Buffer:
        alike = self._by_size[size]
        buffer = alike[0][-1]
        del alike[0]
        if not alike:
            del self._by_size[size]
        self._nbytes -= size
        return buffer
