"""The device layer: the only code that sees Vulkan. Importing it does not load the Vulkan loader."""

from vkinfer.gpu.commands import Barrier, Command, Copy, Dispatch, Span, Split
from vkinfer.gpu.device import Device
from vkinfer.gpu.frames import Work
from vkinfer.gpu.memory import Buffer, MemoryUse
from vkinfer.gpu.parameters import sizes_in
from vkinfer.gpu.physical import DeviceInfo
from vkinfer.gpu.recording import Recording
from vkinfer.gpu.selection import Selector, devices, open_device, start_opening

__all__ = [
    "Barrier",
    "Buffer",
    "Command",
    "Copy",
    "Device",
    "DeviceInfo",
    "Dispatch",
    "MemoryUse",
    "Recording",
    "Selector",
    "Span",
    "Split",
    "Work",
    "devices",
    "open_device",
    "sizes_in",
    "start_opening",
]
