"""Buffers, and the sub-allocator that takes them from large blocks of device memory."""

import mmap
import threading
import warnings
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vkinfer.core.errors import InputError, OutOfMemoryError, PerformanceWarning
from vkinfer.core.shapes import round_up
from vkinfer.core.traits import ALIGNMENT
from vkinfer.gpu.memory.ranges import FreeRanges
from vkinfer.gpu.vulkan.api import Handle, check, create, struct, vk
from vkinfer.gpu.vulkan.heaps import choose_heaps
from vkinfer.gpu.vulkan.physical import PhysicalDevice

Role: TypeAlias = Literal["storage", "feed", "host", "upload", "readback"]
"""What a buffer is for, which decides its memory type: tensors on the device, inputs that the host writes directly to
the device's memory, imported host memory, and staging for each direction.
"""


_BLOCK_BYTES: dict[Role, int] = {"storage": 64 << 20, "feed": 4 << 20, "upload": 16 << 20, "readback": 16 << 20}


def format_bytes(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


@dataclass(frozen=True)
class MemoryUse:
    """The memory that a device's buffers take."""

    live_bytes: int
    buffers: int
    reserved_bytes: int
    """Taken from the driver: live bytes, padding, and the free parts of blocks."""
    storage_bytes: int
    """The live bytes that are not staging memory."""
    reserved_storage_bytes: int


@dataclass(frozen=True, eq=False)
class MemoryBlock:
    """One VkDeviceMemory, covered by one VkBuffer."""

    handle: Handle
    memory: Handle
    size: int
    role: Role
    type_index: int
    address: int | None
    readable: bool
    free: FreeRanges
    pages: mmap.mmap | None = None
    """The host's own memory, if the block was imported. It must outlive the block."""


class _HostView:
    """The base of an array over a buffer's memory, through which the array keeps the buffer alive."""

    def __init__(self, buffer: "Buffer", address: int) -> None:
        self.buffer = buffer
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (buffer.size,), "data": (address, False)}


class Buffer:
    """A range of a `MemoryBlock`. It is freed when the last reference is dropped."""

    __slots__ = ("__weakref__", "allocator", "block", "size", "start")

    def __init__(self, allocator: "Allocator", block: MemoryBlock, start: int, size: int) -> None:
        self.allocator = allocator
        self.block = block
        self.start = start
        self.size = size

    @property
    def mapped(self) -> NDArray[np.uint8] | None:
        """A new NumPy view of the bytes, or None unless the host can read them efficiently."""
        return self.host_view() if self.block.readable else None

    def host_view(self) -> NDArray[np.uint8] | None:
        """Like `mapped`, but also for uncached memory, which is fast to write and slow to read."""
        address = self.block.address
        return None if address is None else np.asarray(_HostView(self, address + self.start))

    def __repr__(self) -> str:
        return f"<Buffer of {self.size} bytes, {self.block.role}>"

    def __del__(self) -> None:
        # A finaliser can run on any thread, at any point, with the allocator's lock held: it may only enqueue.
        self.allocator.dropped.append((self.block, self.start, self.size))


def _footprint(size: int) -> int:
    return round_up(max(size, 1), ALIGNMENT)


def _filled_bytes(sizes: Iterable[int], most: int) -> int:
    """Return what the first buffers take that fit in `most` bytes. If all fit, return `most`."""
    ends = list(accumulate(map(_footprint, sizes)))
    return most if ends[-1] <= most else ends[bisect_right(ends, most) - 1]


class Allocator:
    def __init__(self, physical: PhysicalDevice, device: Handle, *, map_storage: bool) -> None:
        self._physical = physical
        self._device = device
        self._table = physical.memory_table()
        self._max_bytes = physical.max_allocation_bytes() // ALIGNMENT * ALIGNMENT
        self._lock = threading.Lock()
        self._blocks: list[MemoryBlock] = []
        self._live_bytes: Counter[Role] = Counter()
        self._buffers = 0
        self._warned_of_spill = False
        self.dropped: deque[tuple[MemoryBlock, int, int]] = deque()
        """The ranges of buffers that were garbage collected. The next allocation reclaims them."""

        # Buffers of the same usage accept the same memory types, whatever their size.
        sample, needs = self._create_buffer(ALIGNMENT)
        vk.vkDestroyBuffer(device, sample, vk.ffi.NULL)
        self.choice = choose_heaps(self._table, needs.memoryTypeBits)
        self._map_storage = map_storage and self.choice.unified
        self._types: dict[Role, tuple[int, ...]] = {
            "storage": self.choice.storage + self.choice.spill,
            "feed": self.choice.feeds if map_storage else (),
            "upload": self.choice.upload,
            "readback": self.choice.readback,
        }
        self.storage_heap_bytes = self._heap_size(self.choice.storage[0])
        heaps = {self._table.types[index].heap for index in self._types["storage"]}
        self.storage_capacity_bytes = sum(self._table.heaps[heap].size for heap in heaps)
        """The size of all the heaps that storage may use, including those in the host's memory."""
        self.has_feeds = bool(self._types["feed"])

    def allocate(self, size: int, role: Role, *, spill: bool = True, upcoming: Collection[int] = ()) -> Buffer:
        """Return a new buffer. When device memory is full, storage goes to host memory only if `spill` allows.

        `upcoming` lists the sizes that will be asked for next, to which a new block is cut.
        """
        if size < 0:
            raise InputError(f"Cannot allocate {size} bytes.")
        if size > self._max_bytes:
            raise OutOfMemoryError(
                f"Cannot allocate {format_bytes(size)}: {self._physical.name} allows at most "
                f"{format_bytes(self._max_bytes)} in one buffer. Use smaller inputs, or float16."
            )
        with self._lock:
            self._reclaim()
            block, start = self._find_range(_footprint(size), role, spill, upcoming)
            buffer = Buffer(self, block, start, size)
            self._live_bytes[role] += size
            self._buffers += 1
            self._release_empty_blocks()
        if role == "storage" and block.type_index in self.choice.spill and not self._warned_of_spill:
            self._warned_of_spill = True
            message = f"The memory of {self._physical.name} is full, so some tensors are kept in slower host memory."
            warnings.warn(message, PerformanceWarning, stacklevel=3)
        return buffer

    def adopt(self, handle: Handle, memory: Handle, type_index: int, pages: mmap.mmap) -> Buffer:
        """Take ownership of a Vulkan buffer over imported pages. It is destroyed once nothing uses it."""
        size = len(pages)
        block = MemoryBlock(handle, memory, size, "host", type_index, None, False, FreeRanges(size), pages)
        block.free.take(size)
        with self._lock:
            self._blocks.append(block)
            self._live_bytes["host"] += size
            self._buffers += 1
        return Buffer(self, block, 0, size)

    def storage_room(self) -> int:
        """Return the bytes that are left in the budget of the first heap for storage."""
        with self._lock:
            return self._room(self.choice.storage[0])

    def trim(self) -> MemoryUse:
        """Reclaim dropped buffers, return empty blocks to the driver, and report the memory still in use."""
        with self._lock:
            self._reclaim()
            self._release_empty_blocks()
            reserved = sum(block.size for block in self._blocks)
            for_storage = sum(block.size for block in self._blocks if block.role in ("storage", "feed"))
            live = self._live_bytes
            return MemoryUse(live.total(), self._buffers, reserved, live["storage"] + live["feed"], for_storage)

    def _reclaim(self) -> None:
        while self.dropped:
            block, start, size = self.dropped.popleft()
            block.free.give_back(start, _footprint(size))
            self._live_bytes[block.role] -= size
            self._buffers -= 1

    def _release_empty_blocks(self) -> None:
        for block in [block for block in self._blocks if block.free.all_free]:
            self._blocks.remove(block)
            vk.vkDestroyBuffer(self._device, block.handle, vk.ffi.NULL)
            vk.vkFreeMemory(self._device, block.memory, vk.ffi.NULL)

    def _find_range(self, size: int, role: Role, spill: bool, upcoming: Collection[int]) -> tuple[MemoryBlock, int]:
        for type_index in self.choice.storage if role == "storage" and not spill else self._types[role]:
            usual = min(_BLOCK_BYTES[role], round_up(self._heap_size(type_index) // 8, ALIGNMENT))
            # A buffer must not pin a block of which no other like it can use the rest.
            is_large = size > usual // 2
            if found := self._free_range(size, role, type_index, size if is_large else usual):
                return found
            self._release_empty_blocks()
            for block_size in (size,) if is_large else (_filled_bytes([size, *upcoming], usual), size):
                new = self._new_block(block_size, role, type_index)
                if new is not None:
                    new.free.take(size)
                    self._blocks.append(new)
                    return new, 0
            if found := self._free_range(size, role, type_index, usual):
                return found
        reserved = sum(block.size for block in self._blocks)
        raise OutOfMemoryError(
            f"{self._physical.name} has no room for {format_bytes(size)} of {role} memory; vkinfer holds "
            f"{format_bytes(reserved)}. Close other sessions or programs, or use smaller inputs or float16."
        )

    def _free_range(self, size: int, role: Role, type_index: int, largest: int) -> tuple[MemoryBlock, int] | None:
        """Take a range from a block of at most `largest` bytes."""
        for block in self._blocks:
            if (block.role, block.type_index) == (role, type_index) and block.size <= largest:
                start = block.free.take(size)
                if start is not None:
                    return block, start
        return None

    def _heap_size(self, type_index: int) -> int:
        return self._table.heaps[self._table.types[type_index].heap].size

    def _room(self, type_index: int) -> int:
        """Return the bytes left in a heap's budget.

        An allocation beyond the budget may still succeed, and then be paged out or get the process killed.
        """
        index = self._table.types[type_index].heap
        heap = self._physical.memory_table().heaps[index]
        ours = sum(block.size for block in self._blocks if self._table.types[block.type_index].heap == index)
        return (heap.budget or heap.size) - max(ours, heap.usage or 0)

    def _create_buffer(self, size: int) -> tuple[Handle, Handle]:
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
        usage |= vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
        usage |= vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
        handle = create("Buffer", self._device, size=size, usage=usage)
        needs = struct("VkMemoryRequirements")
        vk.vkGetBufferMemoryRequirements(self._device, handle, needs)
        return handle, needs

    def _new_block(self, size: int, role: Role, type_index: int) -> MemoryBlock | None:
        if size > self._room(type_index):
            return None
        kind = self._table.types[type_index]
        handle, memory, pointer = vk.ffi.NULL, vk.ffi.new("VkDeviceMemory*"), vk.ffi.new("void**")
        mapped = role != "storage" or (self._map_storage and kind.mappable)
        allocated = False
        try:
            handle, needs = self._create_buffer(size)
            info = struct("VkMemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=type_index)
            check(vk.vkAllocateMemory(self._device, info, vk.ffi.NULL, memory), "allocate memory")
            allocated = True
            check(vk.vkBindBufferMemory(self._device, handle, memory[0], 0), "bind memory")
            if mapped:
                check(vk.vkMapMemory(self._device, memory[0], 0, size, 0, pointer), "map memory")
                if int(vk.ffi.cast("intptr_t", pointer[0])) in (0, -1):  # Lavapipe reports a failed mmap as success.
                    raise OutOfMemoryError
        except BaseException as error:
            vk.vkDestroyBuffer(self._device, handle, vk.ffi.NULL)
            if allocated:
                vk.vkFreeMemory(self._device, memory[0], vk.ffi.NULL)
            if isinstance(error, OutOfMemoryError):
                return None
            raise
        address = int(vk.ffi.cast("uintptr_t", pointer[0])) if mapped else None
        readable = mapped and (role != "storage" or kind.cached)
        return MemoryBlock(handle, memory[0], size, role, type_index, address, readable, FreeRanges(size))
