"""Keeps a segment's recordings, so that a loop over the same buffers records nothing.

A recording's descriptor sets are fixed, so it is valid for only one set of addresses of the device arrays that it
binds. Many sets of addresses never occur again. The cache therefore starts small, and grows by one whenever an evicted
recording is needed again.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable

from vkinfer.gpu import Recording

INITIAL_CAPACITY = 4
MAX_CAPACITY = 64


class RecordingCache:
    """A least-recently-used cache of recordings."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, Recording] = OrderedDict()
        self._capacity = INITIAL_CAPACITY
        self._evicted: deque[int] = deque(maxlen=MAX_CAPACITY)
        """The hashes of the keys that were evicted most recently."""

    def get(self, key: Hashable) -> Recording | None:
        """Return the recording for `key`, if there is one, and mark it as the most recently used."""
        recording = self.entries.get(key)
        if recording is not None:
            self.entries.move_to_end(key)
        return recording

    def add(self, key: Hashable, recording: Recording) -> None:
        """Store a new recording, and evict the least recently used one if the cache is full."""
        self.entries[key] = recording
        self._capacity = min(self._capacity + (hash(key) in self._evicted), MAX_CAPACITY)
        if len(self.entries) > self._capacity:
            self._evicted.append(hash(self.entries.popitem(last=False)[0]))
