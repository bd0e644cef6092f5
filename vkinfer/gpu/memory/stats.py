"""Counts a device's tensors, and the data that crosses between it and the host."""

from dataclasses import dataclass, field

from vkinfer.gpu.memory.allocator import Buffer


@dataclass
class Traffic:
    """The arrays that have crossed in one direction."""

    count: int = 0
    nbytes: int = 0

    def add(self, nbytes: int, count: int = 1) -> None:
        self.count += count
        self.nbytes += nbytes


@dataclass
class MemoryStats:
    """The runtime keeps it, since only that can tell data from a recording's parameters."""

    live: dict[int, tuple[int, Buffer]] = field(default_factory=dict)
    """The bytes and the buffer of each tensor's storage, by its id. A finaliser can remove one without a lock.

    Holding the buffer keeps the cycle collector from freeing it along with a tensor that hands it on as a spare.
    """
    uploads: Traffic = field(default_factory=Traffic)
    downloads: Traffic = field(default_factory=Traffic)
