"""Reads a file of weights by offset. If the file changes, a read still gives the original bytes or an error.

The file is not memory-mapped, because a mapping shows later writes, kills the process if the file shrinks, and locks
the file on Windows.
"""

import mmap
import os
import weakref
import zlib
from pathlib import Path
from typing import BinaryIO

from vkinfer.core.errors import ModelError

LFS_SIGNATURE = b"version https://git-lfs"
LFS_POINTER = "a Git LFS pointer; fetch the file itself with `git lfs pull`"
_MIN_MAPPED_BYTES = 1 << 16
"""Buffers of at least this size are anonymous mappings. Unlike heap memory, those return to the system when freed."""


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class DataFile:
    """A file from which ranges of bytes are read on demand.

    With `hold`, the file is kept open on systems where that does not lock it. It can then still be read after it has
    been deleted or replaced.
    """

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
        buffer = memoryview(
            mmap.mmap(-1, size, access=mmap.ACCESS_COPY) if size >= _MIN_MAPPED_BYTES else bytearray(size)
        )
        self.read_into(buffer, offset)
        return buffer

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill `buffer` with the bytes from `offset`."""
        size = len(buffer)
        try:
            count, status = self._fill(buffer, offset)
        except OSError as error:
            raise self._unavailable(f"cannot be read ({error.strerror})") from error
        # Modification times are coarse and can be set, so they are only trusted for a range that has no checksum yet.
        checksum, known = zlib.crc32(buffer), self._checksums.get((offset, size))
        unchanged = _identity(status) == self._identity if known is None else checksum == known
        if count < size or not unchanged:
            raise self._unavailable("has changed since the model was opened")
        self._checksums[offset, size] = checksum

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
