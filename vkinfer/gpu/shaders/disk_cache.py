"""Files that only save time: losing, corrupting or failing to write one is never an error."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_MAX_BYTES = 256 << 20


def cache_dir() -> Path:
    """VKINFER_CACHE_DIR, or the user's cache folder. It may not exist yet, and in the end may not be writable."""
    try:
        return Path(os.environ.get("VKINFER_CACHE_DIR") or platformdirs.user_cache_dir("vkinfer", appauthor=False))
    except (RuntimeError, OSError):  # A container's user may have no home.
        return Path(os.devnull)


class CacheFile:
    """Bytes stored behind a hash of themselves and of `identity`, since drivers crash on damaged or foreign data."""

    def __init__(self, name: str, identity: bytes) -> None:
        self.path = cache_dir() / f"{name}-{hashlib.sha256(identity).hexdigest()[:16]}.bin"
        self._identity = identity
        self._stored = b""

    def _digest(self, payload: bytes) -> bytes:
        digest = hashlib.sha256(self._identity)
        digest.update(payload)
        return digest.digest()

    def read(self) -> bytes:
        """The payload, or nothing if it is missing, damaged, or so large that it is better to start again."""
        try:
            with self.path.open("rb") as file:
                if os.fstat(file.fileno()).st_size > _MAX_BYTES:
                    return b""
                digest, payload = file.read(hashlib.sha256().digest_size), file.read()
        except OSError:
            return b""
        if digest != self._digest(payload):
            return b""
        self._stored = digest
        return payload

    def write(self, payload: bytes) -> None:
        """Replace the file in one step, so that another process reads all of the old one or all of the new."""
        digest = self._digest(payload)
        if digest == self._stored:
            return
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(dir=self.path.parent, suffix=".tmp")
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines((digest, payload))
                Path(temporary).replace(self.path)
                self._stored = digest
            finally:
                Path(temporary).unlink(missing_ok=True)
