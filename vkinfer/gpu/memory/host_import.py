"""Lets the device write memory that belongs to the process, through VK_EXT_external_memory_host."""

import mmap
import sys

from vkinfer.core.shapes import round_up
from vkinfer.gpu.memory.allocator import Allocator, Buffer
from vkinfer.gpu.vulkan.api import Handle, create, struct, vk
from vkinfer.gpu.vulkan.features import HOST_MEMORY
from vkinfer.gpu.vulkan.physical import PhysicalDevice


def _new_pages(size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # A forked child gets a copy, as of any array.


def can_import(physical: PhysicalDevice) -> bool:
    """Tell whether buffers can use host memory. SwiftShader has the extension, but does not support it for buffers."""
    if not physical.has(HOST_MEMORY):
        return False
    kind = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
    wanted = struct("VkPhysicalDeviceExternalBufferInfo", usage=vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT, handleType=kind)
    found = struct("VkExternalBufferProperties")
    vk.vkGetPhysicalDeviceExternalBufferProperties(physical.handle, wanted, found)
    return bool(found.externalMemoryProperties.externalMemoryFeatures & vk.VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT)


class Importer:
    def __init__(self, physical: PhysicalDevice, device: Handle, allocator: Allocator) -> None:
        self._physical = physical
        self._device = device
        self._allocator = allocator

    def allocate(self, nbytes: int) -> tuple[mmap.mmap, Buffer] | None:
        """Return new pages and a buffer over them that copies can write, or None if the driver refuses the pages."""
        device, kind = self._device, vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
        limits = self._physical.properties("ExternalMemoryHostPropertiesEXT", HOST_MEMORY)
        if (
            mmap.PAGESIZE % limits.minImportedHostPointerAlignment
            or nbytes > self._physical.max_allocation_bytes() // 2
        ):
            return None
        pages = _new_pages(round_up(nbytes, mmap.PAGESIZE))
        pointer = vk.ffi.cast("void*", vk.ffi.from_buffer(pages))
        name = "vkGetMemoryHostPointerPropertiesEXT"
        query = vk.ffi.cast(f"PFN_{name}", vk.vkGetDeviceProcAddr(device, name.encode()))
        accepted = struct("VkMemoryHostPointerPropertiesEXT")
        if query(device, kind, pointer, accepted) != vk.VK_SUCCESS:
            return None

        external = struct("VkExternalMemoryBufferCreateInfo", handleTypes=kind)
        handle = create("Buffer", device, pNext=external, size=len(pages), usage=vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT)
        needs = struct("VkMemoryRequirements")
        vk.vkGetBufferMemoryRequirements(device, handle, needs)
        allowed = accepted.memoryTypeBits & needs.memoryTypeBits if needs.size <= len(pages) else 0
        types = self._physical.memory_table().types
        index = next((i for i, entry in enumerate(types) if allowed >> i & 1 and entry.mappable), None)
        if index is not None:
            source = struct("VkImportMemoryHostPointerInfoEXT", handleType=kind, pHostPointer=pointer)
            info = struct("VkMemoryAllocateInfo", pNext=source, allocationSize=len(pages), memoryTypeIndex=index)
            memory = vk.ffi.new("VkDeviceMemory*")
            if vk.vkAllocateMemory(device, info, vk.ffi.NULL, memory) == vk.VK_SUCCESS:
                if vk.vkBindBufferMemory(device, handle, memory[0], 0) == vk.VK_SUCCESS:
                    return pages, self._allocator.adopt(handle, memory[0], index, pages)
                vk.vkFreeMemory(device, memory[0], vk.ffi.NULL)
        vk.vkDestroyBuffer(device, handle, vk.ffi.NULL)
        return None
