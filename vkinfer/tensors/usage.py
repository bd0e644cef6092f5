"""`memory`: statistics of a device's memory and of its transfers."""

from dataclasses import dataclass

from vkinfer.gpu import Selector
from vkinfer.tensors.execution import device_for


@dataclass(frozen=True)
class Memory:
    """One device's figures. Transfers count from the start of the process, and include those of sessions."""

    live_bytes: int
    """The storage of all tensors. Views count once, with all of the storage that they keep alive."""
    buffers: int
    """The number of distinct storages that `live_bytes` counts."""
    reserved_bytes: int
    """All memory that vkinfer has allocated from the driver: tensors, weights, cached plans and staging buffers."""
    uploads: int
    uploaded_bytes: int
    downloads: int
    downloaded_bytes: int


def memory(device: Selector = None) -> Memory:
    """Wait for a device, give the memory of dead tensors back to its driver, and report what is left."""
    opened = device_for(device)
    opened.synchronize()
    reserved, stats = opened.memory_in_use().reserved_bytes, opened.stats
    live, up, down = stats.live.copy(), stats.uploads, stats.downloads
    return Memory(
        sum(nbytes for nbytes, _ in live.values()), len(live), reserved, up.count, up.nbytes, down.count, down.nbytes
    )
