"""Memory statistics: a device's live tensors, and the transfers between it and the host."""

from dataclasses import dataclass, field

from vkinfer.gpu.memory.allocator import Buffer


@dataclass
class Traffic:
    """The number and total size of the arrays transferred in one direction."""

    count: int = 0
    nbytes: int = 0

    def add(self, nbytes: int, count: int = 1) -> None:
        self.count += count
        self.nbytes += nbytes


@dataclass
class MemoryStats:
    """The runtime updates these, since the device layer cannot tell a tensor's data from a recording's parameters."""

    live: dict[int, tuple[int, Buffer]] = field(default_factory=dict)
    """The size and the buffer of each tensor's storage, by its id. A finaliser can remove an entry without a lock.

    The entry also keeps the buffer reachable. Otherwise, when a tensor dies in a reference cycle, the garbage collector
    would free the buffer even though the tensor's finaliser returns it to the buffer pool.
    """
    uploads: Traffic = field(default_factory=Traffic)
    downloads: Traffic = field(default_factory=Traffic)
