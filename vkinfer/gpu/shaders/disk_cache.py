"""Cache files on disk. They only save time, so a missing, damaged or unwritable file is never an error."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_MAX_BYTES = 256 << 20


def cache_dir() -> Path:
    """Return VKINFER_CACHE_DIR, or the user's cache folder. It may not exist yet, and may not be writable."""
    try:
        return Path(os.environ.get("VKINFER_CACHE_DIR") or platformdirs.user_cache_dir("vkinfer", appauthor=False))
    except (RuntimeError, OSError):  # A container's user may have no home.
        return Path(os.devnull)


class CacheFile:
    """A payload stored after a hash of the payload and `identity`.

    The hash is checked on reading, since drivers crash on cache data that is damaged or from another device.
    """

    def __init__(self, name: str, identity: bytes) -> None:
        self.path = cache_dir() / f"{name}-{hashlib.sha256(identity).hexdigest()[:16]}.bin"
        self._identity = identity
        self._stored = b""

    def _digest(self, payload: bytes) -> bytes:
        digest = hashlib.sha256(self._identity)
        digest.update(payload)
        return digest.digest()

    def read(self) -> bytes:
        """Return the payload, or no bytes if it is missing, damaged, or so large that it is better to start again."""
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
        """Replace the file atomically, so that another process reads either the whole old file or the whole new one."""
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
