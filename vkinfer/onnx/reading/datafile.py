"""A file of weights, read by position. Whatever becomes of the file, a read gives the original bytes or an error.

Mapping it would not do: a mapping shows later writes, kills the process if the file shrinks, and locks it on Windows.
"""

import mmap
import os
import weakref
import zlib
from pathlib import Path
from typing import BinaryIO

from vkinfer.core.errors import ModelError

_OWN_PAGES = 1 << 16
"""A buffer of this size gets pages of its own. They go back to the system when it is freed, as a heap's may not."""


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class DataFile:
    """With `hold`, the file stays open where that hinders nobody, and so outlasts being deleted or renamed over."""

    def __init__(self, path: Path, file: BinaryIO, *, hold: bool = True) -> None:
        self.path = path
        self._checksums: dict[tuple[int, int], int] = {}
        self._descriptor: int | None = None
        if hold and hasattr(os, "preadv"):
            self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(file.fileno())
        self.size = status.st_size
        self._identity = _identity(status)

    def read(self, offset: int, size: int) -> memoryview:
        """Return new memory that holds `size` bytes from `offset`."""
        buffer = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size >= _OWN_PAGES else bytearray(size))
        try:
            count, status = self._fill(buffer, offset)
        except OSError as error:
            raise self._unavailable(f"cannot be read ({error.strerror})") from error
        # Times of modification are coarse and can be set, so they vouch only for bytes that were never seen.
        checksum, known = zlib.crc32(buffer), self._checksums.get((offset, size))
        unchanged = _identity(status) == self._identity if known is None else checksum == known
        if count < size or not unchanged:
            raise self._unavailable("has changed since the model was opened")
        self._checksums[offset, size] = checksum
        return buffer

    def _fill(self, buffer: memoryview, offset: int) -> tuple[int, os.stat_result]:
        if self._descriptor is None:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.readinto(buffer), os.fstat(file.fileno())
        count = 0
        while count < len(buffer):
            more = os.preadv(self._descriptor, [buffer[count : count + (1 << 30)]], offset + count)
            if not more:
                break
            count += more
        return count, os.fstat(self._descriptor)

    def _unavailable(self, reason: str) -> ModelError:
        return ModelError(
            f"weights that are not on the device are needed from {self.path}, which {reason}; "
            "create a new session, or give the model as bytes if its file cannot be left as it is"
        )
