"""Exits with 0 if there is a Vulkan 1.1 device that works with the given layers: `python probe.py [LAYER...]`.

This is a process of its own because the loader reads its environment once, and a broken driver can crash it.
"""

import contextlib
import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_uint32, c_void_p

_VULKAN_1_1 = 1 << 22 | 1 << 12
_INSTANCE_CREATE_INFO = 1


class InstanceCreateInfo(ctypes.Structure):
    _fields_ = (
        ("sType", c_uint32),
        ("pNext", c_void_p),
        ("flags", c_uint32),
        ("pApplicationInfo", c_void_p),
        ("enabledLayerCount", c_uint32),
        ("ppEnabledLayerNames", POINTER(c_char_p)),
        ("enabledExtensionCount", c_uint32),
        ("ppEnabledExtensionNames", POINTER(c_char_p)),
    )


def find_problem(layers: list[str]) -> str | None:
    # NumPy loads the system's C++ library first, so a driver has to work with that one.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libstdc++.so.6")
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError as error:
        return str(error)

    names = (c_char_p * len(layers))(*(layer.encode() for layer in layers))
    info = InstanceCreateInfo(sType=_INSTANCE_CREATE_INFO, enabledLayerCount=len(layers), ppEnabledLayerNames=names)
    instance = c_void_p()
    if result := vulkan.vkCreateInstance(byref(info), None, byref(instance)):
        return f"vkCreateInstance returned {result}"

    devices = (c_void_p * 64)()
    count = c_uint32(len(devices))
    if vulkan.vkEnumeratePhysicalDevices(instance, byref(count), devices) < 0:
        count.value = 0
    versions = []
    for device in devices[: count.value]:
        properties = (c_uint32 * 1024)()  # Larger than VkPhysicalDeviceProperties, which starts with apiVersion.
        vulkan.vkGetPhysicalDeviceProperties(c_void_p(device), properties)
        versions.append(properties[0])
    vulkan.vkDestroyInstance(instance, None)
    return None if max(versions, default=0) >= _VULKAN_1_1 else "no device supports Vulkan 1.1"


if __name__ == "__main__":
    sys.exit(find_problem(sys.argv[1:]))
