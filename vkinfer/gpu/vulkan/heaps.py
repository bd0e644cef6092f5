"""Which memory types serve storage and staging: a pure function of a device's memory table."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vkinfer.core.errors import DeviceError

_BAR_WINDOW_BYTES = 256 << 20


class Property(enum.IntFlag):
    """VkMemoryPropertyFlagBits."""

    DEVICE_LOCAL = 0x1
    HOST_VISIBLE = 0x2
    HOST_COHERENT = 0x4
    HOST_CACHED = 0x8
    LAZILY_ALLOCATED = 0x10
    PROTECTED = 0x20
    DEVICE_COHERENT_AMD = 0x40
    DEVICE_UNCACHED_AMD = 0x80


_UNUSABLE = Property.LAZILY_ALLOCATED | Property.PROTECTED | Property.DEVICE_COHERENT_AMD | Property.DEVICE_UNCACHED_AMD


@dataclass(frozen=True)
class Heap:
    size: int
    flags: int
    budget: int | None = None
    usage: int | None = None

    @property
    def device_local(self) -> bool:
        return bool(self.flags & 1)


@dataclass(frozen=True)
class MemoryType:
    heap: int
    flags: int

    @property
    def local(self) -> bool:
        return bool(self.flags & Property.DEVICE_LOCAL)

    @property
    def visible(self) -> bool:
        return bool(self.flags & Property.HOST_VISIBLE)

    @property
    def mappable(self) -> bool:
        """The host can use it with no flush or invalidate."""
        return self.visible and bool(self.flags & Property.HOST_COHERENT)

    @property
    def cached(self) -> bool:
        return bool(self.flags & Property.HOST_CACHED)


@dataclass(frozen=True)
class MemoryTable:
    device_type: str
    heaps: tuple[Heap, ...]
    types: tuple[MemoryType, ...]

    @classmethod
    def from_report(cls, report: Mapping[str, Any]) -> "MemoryTable":
        """Read one device of `vkinfer devices --json`."""
        heaps = tuple(Heap(h["size"], h["flags"], h.get("budget"), h.get("usage")) for h in report["heaps"])
        return cls(report["device_type"], heaps, tuple(MemoryType(t["heap"], t["flags"]) for t in report["types"]))


@dataclass(frozen=True)
class HeapChoice:
    """Indices of memory types, each list in the order to try, with at most one type from a heap."""

    storage: tuple[int, ...]
    spill: tuple[int, ...]
    upload: tuple[int, ...]
    readback: tuple[int, ...]
    unified: bool
    """The host writes storage directly, and reads it directly too if it is cached."""
    feeds: tuple[int, ...] = ()
    """Device-local types that the host can write. With a resizable BAR, all of a discrete GPU's memory is such."""


def choose_heaps(table: MemoryTable, allowed_types: int = -1) -> HeapChoice:
    """Choose the memory types for each role. `allowed_types` is the memoryTypeBits of the buffers to be bound."""
    types = table.types
    usable = [i for i, kind in enumerate(types) if allowed_types >> i & 1 and not kind.flags & _UNUSABLE]
    mappable = [i for i in usable if types[i].mappable]
    if not mappable:
        raise DeviceError("The device has no host-visible, coherent memory for buffers, though Vulkan requires it.")

    def size(index: int) -> int:
        return table.heaps[types[index].heap].size

    def first_of_each_heap(ranked: list[int]) -> tuple[int, ...]:
        best: dict[int, int] = {}
        for index in ranked:
            best.setdefault(types[index].heap, index)
        return tuple(best.values())

    local = [i for i in usable if types[i].local]
    private_heaps = {types[i].heap for i in local if not types[i].visible}
    # A small heap that is all host-visible, beside a private one, is the PCI window onto that same memory.
    local = [i for i in local if not private_heaps or types[i].heap in private_heaps or size(i) > _BAR_WINDOW_BYTES]
    if table.device_type == "DISCRETE_GPU":
        local.sort(key=lambda i: (-size(i), types[i].visible))
    else:
        local.sort(key=lambda i: (-size(i), not types[i].mappable, not (types[i].mappable and types[i].cached)))
    storage = first_of_each_heap(local)
    unified = table.device_type != "DISCRETE_GPU" and bool(storage) and types[storage[0]].mappable

    # Uncached memory is the faster for a device across a bus to read. Host reads from it are very slow.
    upload = sorted(mappable, key=lambda i: (types[i].local, types[i].cached != unified, -size(i)))
    readback = sorted(mappable, key=lambda i: (not types[i].cached, types[i].local, -size(i)))
    spill = sorted((i for i in mappable if not types[i].local), key=lambda i: (-size(i), types[i].cached))
    feeds = [i for i in local if types[i].mappable]
    spills, uploads, readbacks = map(first_of_each_heap, (spill, upload, readback))
    return HeapChoice(storage, spills, uploads, readbacks, unified, first_of_each_heap(feeds))


def explain(table: MemoryTable, choice: HeapChoice) -> dict[str, str]:
    """Return, for each role, the reason for its memory type."""
    upload, readback = table.types[choice.upload[0]], table.types[choice.readback[0]]
    if not choice.unified:
        access = "filled and read through staging"
    elif table.types[choice.storage[0]].cached:
        access = "unified, so the host reads and writes it with no copy"
    else:
        access = "unified but uncached, so the host writes it directly and reads it through staging"
    direct = "device-local and host-visible, so inputs need no staging"
    return {
        "feeds": direct if choice.feeds else "no storage is host-visible, so inputs pass through upload staging",
        "storage": f"device-local, largest heap first; {access}",
        "spill": "host memory, used with a warning once storage is full" if choice.spill else "no other heap to use",
        "upload": "host-visible and coherent, "
        + ("device-local as there is no other" if upload.local else "outside device-local memory"),
        "readback": "host-visible and coherent, "
        + ("cached for fast reads" if readback.cached else "uncached as no coherent type is cached"),
    }
