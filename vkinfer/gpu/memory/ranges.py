"""The free ranges of one block of memory."""

import bisect


class FreeRanges:
    """Best-fit allocation. Neighbouring free ranges are merged."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._ranges = [(0, size)]  # Start and end, sorted.

    @property
    def all_free(self) -> bool:
        return self._ranges == [(0, self._size)]

    def take(self, size: int) -> int | None:
        """Allocate `size` bytes, and return their offset, or None if no free range is large enough."""
        fits = [(end - start, index) for index, (start, end) in enumerate(self._ranges) if end - start >= size]
        if not fits:
            return None
        _, index = min(fits)
        start, end = self._ranges[index]
        self._ranges[index : index + 1] = [(start + size, end)] if start + size < end else []
        return start

    def give_back(self, offset: int, size: int) -> None:
        start, end = offset, offset + size
        first = last = bisect.bisect(self._ranges, (start, end))
        if first > 0 and self._ranges[first - 1][1] == start:
            first -= 1
            start = self._ranges[first][0]
        if last < len(self._ranges) and self._ranges[last][0] == end:
            end = self._ranges[last][1]
            last += 1
        self._ranges[first:last] = [(start, end)]
